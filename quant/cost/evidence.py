"""A fitted device, with the range and the limits that its timings support."""

from collections.abc import Sequence
from math import ceil, sqrt
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from npubench.models.graph import Array
from npubench.quant.cost.caveats import NOTICEABLE
from npubench.quant.cost.device import WIDENING, DeviceFile, Evidence, Table
from npubench.quant.cost.fitting import Timing, fit, left_out_ms

_COVERAGE = 0.8
# One ResNet-50 on one chip is published at 0.73 ms and at 1.20 ms, so no range is narrower than this.
_NARROWEST = 2.45
_FEWEST_FAMILIES = 5
_FEW_TIMINGS = 15
# A timing this many times its estimate is taken to show a slow operator.
_OUTLIER = 3

DeviceT = TypeVar("DeviceT", bound=DeviceFile)


class Fitted(NamedTuple, Generic[DeviceT]):
    """A fitted device with its estimates of the timings.

    `left_out_ms` is None if there are too few families to leave one out.
    """

    device: DeviceT
    fitted_ms: Array
    left_out_ms: Array | None


class BoardFit(NamedTuple):
    """A refitted device with its timings. `notes` say what was left out or assumed."""

    fitted: Fitted[Any]
    timings: list[Timing]
    notes: list[str]


def fit_device(base: DeviceT, timings: Sequence[Timing]) -> Fitted[DeviceT]:
    """Fit a device's parameters and range to timings.

    Starts from the parameters of `base`, and keeps its range unless the timings can give their own.
    """
    parameters, measured = fit(timings, base.parameters), np.array([timing.ms for timing in timings])
    fitted = np.array([timing.demand.ms(parameters).sum() for timing in timings])
    count, caveats, left_out = len(timings), [], None
    if len({timing.family for timing in timings}) >= _FEWEST_FAMILIES:
        left_out = left_out_ms(timings, base.parameters)
        low, high = error_range(measured / left_out)
        if count < _FEW_TIMINGS:
            low, high = low / sqrt(WIDENING), high * sqrt(WIDENING)
            caveats.append(f"{base.name} was fitted to only {count} timings, so the range is wider.")
    else:
        low, high = min(base.evidence.low, *measured / fitted), max(base.evidence.high, *measured / fitted)
        caveats.append(
            f"{base.name} was fitted to fewer than {_FEWEST_FAMILIES} families of models, too few to measure "
            f"its error. The range is at least that of {base.chip}."
        )
    operators = [_noticeable_operators(timing, parameters) for timing in timings]
    macs, batches = [timing.macs for timing in timings], [timing.batch for timing in timings]
    evidence = Evidence(
        timings=count,
        low=round(low, 3),
        high=round(high, 3),
        macs=(min(macs), max(macs)),
        batches=(min(batches), max(batches)),
        operators=sorted(set().union(*operators)),
        suspects=_suspects(operators, measured / fitted),
        caveats=caveats,
    )
    return Fitted(base.model_copy(update={"parameters": parameters, "evidence": evidence}), fitted, left_out)


def refit_device(base: DeviceT, timings: Sequence[Timing]) -> Fitted[DeviceT]:
    """As `fit_device`, for a `base` that was fitted itself: the models behind it stay familiar."""
    result = fit_device(base, timings)
    old, new = base.evidence, result.device.evidence
    both = {
        "macs": (min(*old.macs, *new.macs), max(*old.macs, *new.macs)),
        "batches": (min(*old.batches, *new.batches), max(*old.batches, *new.batches)),
        "operators": sorted({*old.operators, *new.operators}),
        "suspects": {op: x for op, x in old.suspects.items() if op not in new.operators} | new.suspects,
    }
    return result._replace(device=result.device.model_copy(update={"evidence": new.model_copy(update=both)}))


def error_range(ratios: Array) -> tuple[float, float]:
    """The shortest interval that should hold four in five new ratios of measured to estimated time."""
    ordered = np.sort(ratios)
    held = min(ceil(_COVERAGE * (len(ordered) + 1)), len(ordered))
    low, high = min(zip(ordered, ordered[held - 1 :], strict=False), key=lambda ends: ends[1] / ends[0])
    low, high = min(low, 1), max(high, 1)
    slack = sqrt(max(_NARROWEST * low / high, 1))
    return float(low / slack), float(high * slack)


def _noticeable_operators(timing: Timing, parameters: Table) -> set[str]:
    """Half of what an estimate calls noticeable, so that a fitted model is seldom unlike itself."""
    ms, ops = timing.demand.ms(parameters), np.array([work.op for work in timing.works])
    return {op for op in set(ops.tolist()) if ms[ops == op].sum() > NOTICEABLE / 2 * ms.sum()}


def _suspects(operators: Sequence[set[str]], ratios: Array) -> dict[str, float]:
    """The operators that only outliers have, each with its worst outlier's ratio."""
    pairs = sorted(zip(ratios.tolist(), map(sorted, operators), strict=True))
    cleared = {op for ratio, ops in pairs if ratio < _OUTLIER for op in ops}
    return {op: round(ratio, 2) for ratio, ops in pairs for op in ops if op not in cleared}
