"""Everything that is found out about each layer, and the order of blame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, isinf

from npubench.quant.analysis.fused_layers import FusedLayer
from npubench.quant.analysis.losses import Loss, noise_ratio
from npubench.quant.analysis.meters import LayerMeter, Profile
from npubench.quant.analysis.target import Diagnosis
from npubench.quant.metrics.outputs import Distance

Report = Callable[[str, int, int], None]

_MOST_EXPLAINED = 5
_LEAST_SHARE_EXPLAINED = 0.02


@dataclass
class LayerFigures:
    """`loss` is the effect on the outputs. Unless `measured`, it is the layer's part of a group's.

    For the worst layers, `storage_loss` is the ratio that storing the output gives alone, and `clipping_loss`
    that of clipping it.
    """

    site: FusedLayer
    position: int
    meter: LayerMeter
    own: Distance | None = None
    weight: Distance | None = None
    loss: Loss | None = None
    measured: bool = True
    storage_loss: float = 0.0
    clipping_loss: float = 0.0
    cause: Diagnosis | None = None

    @cached_property
    def profile(self) -> Profile:
        """Of the probes, in bins that span every sample's values."""
        return Profile(self.meter.low, self.meter.high)

    @property
    def own_ratio(self) -> float:
        return noise_ratio(self.own.sqnr_db) if self.own and not self.meter.is_mask else 0.0

    @property
    def accumulated_ratio(self) -> float:
        return 0.0 if self.meter.is_mask else noise_ratio(self.meter.accumulated.sqnr_db)


def shares(amounts: Sequence[float]) -> list[float]:
    """Infinite amounts share everything."""
    amounts = [float(isinf(x)) for x in amounts] if inf in amounts else amounts
    total = sum(amounts)
    return [x / total if total else 0.0 for x in amounts]


def by_effect(layers: Sequence[LayerFigures]) -> list[tuple[LayerFigures, float]]:
    """Each layer with its effect, or with its own error if that is all there is. Worst, then earliest,
    first."""
    amounts = [(layer, layer.loss.ratio if layer.loss else layer.own_ratio) for layer in layers]
    return sorted(amounts, key=lambda pair: -pair[1])


def by_added_error(layers: Sequence[LayerFigures]) -> list[tuple[LayerFigures, float]]:
    """Each layer with how much it adds to the error that reaches it, worst first."""
    reaching: dict[str, float] = {}
    added = []
    for layer in layers:
        before, after = (
            max((reaching.get(x, 0.0) for x in layer.site.inputs), default=0.0),
            layer.accumulated_ratio,
        )
        added.append((layer, after - before if after > before else 0.0))
        reaching |= dict.fromkeys(layer.site.outputs, after)
    return sorted(added, key=lambda pair: -pair[1])


def worst_few(ranked: Sequence[tuple[LayerFigures, float]]) -> list[LayerFigures]:
    parts = shares([amount for _, amount in ranked])
    return [
        layer
        for place, ((layer, _), share) in enumerate(zip(ranked[:_MOST_EXPLAINED], parts, strict=False))
        if share >= _LEAST_SHARE_EXPLAINED or (share and not place)
    ]
