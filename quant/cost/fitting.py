"""Fitting a device's parameters to timings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from npubench.models.graph import Array
from npubench.quant.cost.device import Parameters
from npubench.quant.cost.layers import Work
from npubench.quant.cost.timing import Demand

_NAMES = tuple(Parameters.model_fields)
# Timings of one model differ by about this much between toolchain versions, in log units.
_NOISE = 0.15
# How far a parameter is expected to lie from its starting value, in log units.
_PRIOR_SPREAD = 1.0


@dataclass(frozen=True)
class Timing:
    """Timings of one `family` are left out together."""

    name: str
    family: str
    ms: float
    demand: Demand
    works: Sequence[Work]
    batch: int = 1

    @property
    def macs(self) -> int:
        return sum(work.macs for work in self.works)


def fit(timings: Sequence[Timing], start: Parameters) -> Parameters:
    """Least squares in log time. An outlier pulls no harder than a timing `_NOISE` off, and what the timings
    leave open stays near `start`."""
    origin = np.log([getattr(start, name) for name in _NAMES])
    measured = np.log([timing.ms for timing in timings])
    joined = Demand(*map(np.concatenate, zip(*(timing.demand for timing in timings), strict=True)))
    firsts = np.cumsum([0, *(len(timing.works) for timing in timings[:-1])])

    def parameters(logs: Array) -> Parameters:
        return Parameters.model_construct(None, **dict(zip(_NAMES, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: Array) -> Array:
        errors = (np.log(np.add.reduceat(joined.ms(parameters(logs)), firsts)) - measured) / _NOISE
        # The square of this is the pseudo-Huber loss, which is for the timings alone.
        softened = errors * np.sqrt(2 / (1 + np.hypot(1, errors)))
        return np.concatenate([softened, (logs - origin) / _PRIOR_SPREAD])

    # No kernel beats the hardware's peak.
    upper = np.array([0 if name.endswith("efficiency") else np.inf for name in _NAMES])
    found = least_squares(residuals, np.minimum(origin, upper), bounds=(-np.inf, upper), ftol=1e-6)
    return Parameters(**{name: float(f"{value:.4g}") for name, value in parameters(found.x)})


def left_out_ms(timings: Sequence[Timing], start: Parameters) -> Array:
    """Each timing's estimate from a fit to the other families."""
    fits = {
        family: fit([timing for timing in timings if timing.family != family], start)
        for family in {timing.family for timing in timings}
    }
    return np.array([timing.demand.ms(fits[timing.family]).sum() for timing in timings])
