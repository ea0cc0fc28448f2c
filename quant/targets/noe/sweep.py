"""The whole model under other settings of the quantizer, from one set of statistics."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from npubench.quant.calibration.methods import CalibrationMethod
from npubench.quant.calibration.statistics import Statistics
from npubench.quant.core.params import QuantScheme
from npubench.quant.targets.noe.plan import QuantPlan, make_plan
from npubench.quant.targets.noe.ranges import choose_ranges

STRATEGIES = tuple(
    map(
        CalibrationMethod.parse,
        ("mean", "extrema", "5std", "0.9percentile", "aciq_gauss", "aciq_laplace", "kld"),
    )
)


@dataclass(frozen=True)
class Choice:
    """The fields are the cfg's keys. A cfg's overrides for single layers stay as they are."""

    quantize_method_for_weight: QuantScheme
    quantize_method_for_activation: QuantScheme
    calibration_strategy_for_activation: CalibrationMethod

    @classmethod
    def of(cls, plan: QuantPlan) -> "Choice":
        base = plan.settings.base
        return cls(
            base.quantize_method_for_weight,
            base.quantize_method_for_activation,
            base.calibration_strategy_for_activation,
        )

    def plan(self, current: QuantPlan, statistics: dict[str, Statistics]) -> QuantPlan:
        settings = replace(current.settings, base=replace(current.settings.base, **vars(self)))
        return make_plan(current.network, settings, choose_ranges(current.network, settings, statistics))


def trial_count(current: Choice) -> int:
    return 4 + len(set(STRATEGIES) - {current.calibration_strategy_for_activation})


def choices(current: Choice, loss: Callable[[Choice], float]) -> Iterator[list[Choice]]:
    """The four kinds of scale with the current strategy, then each other strategy with the best of them.

    `loss` is asked only about choices that have been given already.
    """
    weights, activations = current.quantize_method_for_weight, current.quantize_method_for_activation
    other = QuantScheme("asymmetric" if activations.symmetric else "symmetric_full_range")
    scales = [
        Choice(replace(weights, per_channel=per_channel), method, current.calibration_strategy_for_activation)
        for per_channel, method in product(
            (weights.per_channel, not weights.per_channel), (activations, other)
        )
    ]
    yield scales
    best = min(scales, key=loss)
    yield [
        replace(best, calibration_strategy_for_activation=strategy)
        for strategy in STRATEGIES
        if strategy != current.calibration_strategy_for_activation
    ]
