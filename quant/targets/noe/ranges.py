"""Calibrating a network: the range of each tensor that will be stored as integers."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from npubench.models.graph import Array, Tensors
from npubench.quant.calibration import Watch, gather_statistics
from npubench.quant.statistics import Detail, Statistics, summarise
from npubench.quant.targets.noe.network import Network
from npubench.quant.targets.noe.rules import Output, Rule
from npubench.quant.targets.noe.settings import LayerSettings, Settings


@dataclass(frozen=True)
class Range:
    """`low` to `high` is what the integers cover. `smallest` is the least value seen, which decides the sign."""

    low: float
    high: float
    smallest: float


def tensor_settings(network: Network, settings: Settings) -> dict[str, LayerSettings]:
    """The settings behind each float input and layer output."""
    chosen = {name: settings.for_layer(name, "Input") for name in network.graph.inputs}
    for layer, rule in zip(network.layers, network.rules, strict=True):
        chosen |= dict.fromkeys(filter(None, layer.outputs), settings.for_layer(layer.name, *rule.types))
    return {name: own for name, own in chosen.items() if network.graph.specs[name].is_float}


def observe(
    network: Network,
    settings: Settings,
    samples: Iterable[Tensors],
    threads: int,
    detail: Detail = Detail.EXTREMES,
) -> dict[str, Statistics]:
    """Measure what each tensor's strategy needs, and at least `detail`."""
    never_negative = {
        name
        for layer, rule in zip(network.layers, network.rules, strict=True)
        if _is_unsigned(rule)
        for name in layer.outputs
    }
    watches = {
        name: Watch(
            max(detail, own.calibration_strategy_for_activation.detail),
            own.running_statistic_momentum,
            floor=name in never_negative,
        )
        for name, own in tensor_settings(network, settings).items()
    }
    return gather_statistics(network.graph, watches, samples, settings.calibration_batch_size, threads)


def choose_ranges(
    network: Network, settings: Settings, statistics: dict[str, Statistics]
) -> dict[str, Range]:
    return {name: _range(statistics[name], own) for name, own in tensor_settings(network, settings).items()}


def constant_range(values: Array, settings: LayerSettings) -> Range:
    with np.errstate(all="ignore"):
        rows = (
            values.astype(np.float32, copy=False).reshape(1, -1)
            if values.size
            else np.zeros((1, 1), np.float32)
        )
        return _range(summarise(rows, settings.calibration_strategy_for_activation.detail), settings)


def _range(seen: Statistics, settings: LayerSettings) -> Range:
    if not np.isfinite(seen.largest - seen.smallest):
        return Range(-np.inf, np.inf, -np.inf)
    strategy = settings.calibration_strategy_for_activation
    low, high = strategy.ranges(seen, settings.activation_bits, settings.activation_method.symmetric)
    return Range(low.item(), high.item(), seen.smallest.item())


def _is_unsigned(rule: Rule) -> bool:
    return rule.output in (Output.UNSIGNED, Output.PROBABILITY)
