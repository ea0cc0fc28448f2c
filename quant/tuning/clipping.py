"""Getting a chosen range out of the vendor's calibration strategies.

The vendor calibrates on the tuned model, whose statistics move with every change of weights. So a range is
held as its width, and the strategy's factor is worked out last. The width alone decides the scale.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from npubench.models.graph import Array
from npubench.quant.calibration.methods import CalibrationMethod
from npubench.quant.calibration.statistics import Statistics
from npubench.quant.tuning.tails import Tails

# `aciq_gauss` is the only strategy that moves one end alone, but it makes calibration slower.
_LEAST_GAUSS_SAVING = 0.9
_LOPSIDED = 0.7
_FACTORS = 2 ** np.arange(-6, 2, 1 / 16)

Kind = Literal["percentile", "symmetric", "aciq_gauss"]


@dataclass(frozen=True)
class Clip:
    kind: Kind
    width: float

    def settings(self, seen: Statistics) -> dict[str, str]:
        """The cfg's values that give this width to a tensor with these statistics."""
        low, high = _extremes(seen)
        if self.kind == "aciq_gauss":
            low, high = _gaussian(seen)
        unit = 2 * max(-low, high) if self.kind == "symmetric" else high - low
        strategy = "aciq_gauss" if self.kind == "aciq_gauss" else "percentile"
        chosen = {"calibration_strategy_for_activation": f"{self.width / unit:.8f}{strategy}"} if unit else {}
        if self.kind == "symmetric":
            chosen["quantize_method_for_activation"] = "per_tensor_symmetric_full_range"
        return chosen

    def raised(self, seen: Statistics) -> dict[str, str]:
        """The same for a 16-bit or float layer, whose range matters only to the int8 layers that read it."""
        low, high = _extremes(seen)
        wider = self.kind != "aciq_gauss" and self.width > high - low > 0
        return Clip("percentile", self.width).settings(seen) if wider else {}


def unclipped(peaks: Array, seen: Statistics) -> Clip | None:
    """The extremes of `peaks` alone, since `seen` includes the samples that will judge the range."""
    (low, high), (below, above) = _extremes(seen), peaks.max(axis=(1, 2)).tolist()
    width = min(max(below, 0), -low) + min(max(above, 0), high)
    return Clip("percentile", width or high - low) if high > low else None


def is_lopsided(tails: Tails) -> bool:
    """Whether the tensor may want its two ends set apart, and so needs its mean and deviation measured."""
    below, above = tails.reach.max(axis=1)
    return bool(0 < below < _LOPSIDED * above)


def choose_clip(tails: Tails, seen: Statistics) -> Clip | None:
    """The range with the least expected error, of those that the vendor can be made to choose."""
    low, high = _extremes(seen)
    if not high > low:
        return None
    # A fused Relu6 has its 6 only where the integers saturate.
    ceiling = tails.limits[1].max() if low == 0 else np.inf
    factors = np.minimum(_FACTORS, ceiling / high if high else np.inf)
    options: dict[Kind, tuple[Array, Array]] = {"percentile": (-low * factors, high * factors)}
    if low < 0:
        options["symmetric"] = (max(-low, high) * factors,) * 2
        if seen.std is not None and (floor := _gaussian(seen)[0]) < 0 < high:
            options["aciq_gauss"] = np.full_like(factors, -floor), high * factors
    scored, tails = [], tails.as_one_range()
    for kind, (below, above) in options.items():
        errors = tails.error(below, above) / (_LEAST_GAUSS_SAVING if kind == "aciq_gauss" else 1)
        scored.append((errors.min(), Clip(kind, float((below + above)[errors.argmin()]))))
    return min(scored, key=lambda pair: pair[0])[1]


def _extremes(seen: Statistics) -> tuple[float, float]:
    return min(seen.smallest.item(), 0), max(seen.largest.item(), 0)


def _gaussian(seen: Statistics) -> tuple[float, float]:
    low, high = CalibrationMethod("aciq_gauss").ends(seen, 8, symmetric=False)
    return low.item(), high.item()
