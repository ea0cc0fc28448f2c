"""Fitting a device's parameters to timings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from scipy.optimize import least_squares

from npubench.models.graph import Array
from npubench.quant.cost.device import Table

# Timings of one model differ by about this much between toolchain versions, in log units.
_NOISE = 0.15
# How far a parameter is expected to lie from its starting value, in log units.
_PRIOR_SPREAD = 1.0

ParametersT = TypeVar("ParametersT", bound=Table)


class AnyDemand(Protocol):
    """What a model asks of a device, in any cost model: a named tuple of arrays with a row for each work."""

    def __iter__(self) -> Iterator[Array]: ...

    def ms(self, fitted: Any) -> Array: ...


class AnyWork(Protocol):
    """One layer's work, in any cost model."""

    @property
    def op(self) -> str: ...

    @property
    def macs(self) -> int: ...


@dataclass(frozen=True)
class Timing:
    """A model's measured time, with what the cost model knows of it.

    Timings of one `family` are left out together. One that `may_be_throttled` can be far too long.
    """

    name: str
    family: str
    ms: float
    demand: AnyDemand
    works: Sequence[AnyWork]
    batch: int = 1
    may_be_throttled: bool = False

    @property
    def macs(self) -> int:
        return sum(work.macs for work in self.works)


def fit(timings: Sequence[Timing], start: ParametersT) -> ParametersT:
    """Fit parameters by robust least squares in log time (pseudo-Huber loss, with a prior around `start`).

    An outlier pulls no harder than a timing `_NOISE` off.
    """
    kind, names = type(start), list(type(start).model_fields)
    origin = np.log([getattr(start, name) for name in names])
    measured = np.log([timing.ms for timing in timings])
    throttled = np.array([timing.may_be_throttled for timing in timings])
    demands = [timing.demand for timing in timings]
    joined = type(demands[0])(*map(np.concatenate, zip(*demands, strict=True)))
    firsts = np.cumsum([0, *(len(timing.works) for timing in timings[:-1])])

    def parameters(logs: Array) -> ParametersT:
        return kind.model_construct(None, **dict(zip(names, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: Array) -> Array:
        errors = (np.log(np.add.reduceat(joined.ms(parameters(logs)), firsts)) - measured) / _NOISE
        # The square of this is the pseudo-Huber loss, which is for the timings alone.
        softened = errors * np.sqrt(2 / (1 + np.hypot(1, errors)))
        # And of this the Cauchy loss, under which a timing pulls the less the longer it is.
        softened = np.where(throttled & (errors < 0), -np.sqrt(np.log1p(errors**2)), softened)
        return np.concatenate([softened, (logs - origin) / _PRIOR_SPREAD])

    # No kernel beats the hardware's peak.
    upper = np.array([0 if name.endswith("efficiency") else np.inf for name in names])
    found = least_squares(residuals, np.minimum(origin, upper), bounds=(-np.inf, upper), ftol=1e-6)
    return kind(**{name: float(f"{value:.4g}") for name, value in parameters(found.x)})


def left_out_ms(timings: Sequence[Timing], start: Table) -> Array:
    """Each timing's estimate from a fit to the other families."""
    fits = {
        family: fit([timing for timing in timings if timing.family != family], start)
        for family in {timing.family for timing in timings}
    }
    return np.array([timing.demand.ms(fits[timing.family]).sum() for timing in timings])
