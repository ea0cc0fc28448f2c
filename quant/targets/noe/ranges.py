"""Calibrating a network: the range of each tensor that will be stored as integers."""

from collections.abc import Mapping

import numpy as np

from npubench.models.data.dataset import Dataset
from npubench.models.graph import Array
from npubench.quant.calibration.observers import ObserverSettings, gather_statistics
from npubench.quant.calibration.statistics import Detail, Statistics, as_row, summarise
from npubench.quant.core.plan import Range
from npubench.quant.targets.noe import float_pass
from npubench.quant.targets.noe.network import NoeLayerGraph
from npubench.quant.targets.noe.rules import Output, Rule
from npubench.quant.targets.noe.settings import LayerSettings, Settings

# In multiply-accumulates: about a second on two cores.
_MOST_WORK_FOR_EXACT_RANGES = 2e10


def tensor_settings(network: NoeLayerGraph, settings: Settings) -> dict[str, LayerSettings]:
    """The settings behind each float input and layer output."""
    chosen = {name: settings.for_layer(name, "Input") for name in network.graph.inputs}
    for layer, rule in zip(network.layers, network.rules, strict=True):
        chosen |= dict.fromkeys(filter(None, layer.outputs), settings.for_layer(layer.name, *rule.types))
    return {name: own for name, own in chosen.items() if network.graph.specs[name].is_float}


def observe(
    network: NoeLayerGraph,
    settings: Settings,
    samples: Dataset,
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
    observed = {
        name: ObserverSettings(
            max(detail, own.calibration_strategy_for_activation.detail),
            own.running_statistic_momentum,
            floor=name in never_negative,
        )
        for name, own in tensor_settings(network, settings).items()
    }
    exact = measures_exactly(network, settings, len(samples))
    model = float_pass.FloatPass(network) if exact else network.graph
    return gather_statistics(model, observed, samples, settings.calibration_batch_size, threads)


def measures_exactly(network: NoeLayerGraph, settings: Settings, samples: int) -> bool:
    """Whether calibration follows the vendor's float roundings: as set, or else where that is quick."""
    if settings.exact_ranges is None:
        return samples * float_pass.cost(network) <= _MOST_WORK_FOR_EXACT_RANGES
    return settings.exact_ranges


def choose_ranges(
    network: NoeLayerGraph, settings: Settings, statistics: Mapping[str, Statistics]
) -> dict[str, Range]:
    """Each activation's range, by its own calibration method."""
    # ONNX Runtime's approximations of these overshoot 1 by an ulp.
    bounded = {layer.outputs[0] for layer in network.layers if layer.op in ("Sigmoid", "Tanh")}
    return {
        name: _range(statistics[name].within(-1, 1) if name in bounded else statistics[name], own)
        for name, own in tensor_settings(network, settings).items()
    }


def constant_range(values: Array, settings: LayerSettings) -> Range:
    """The range of a constant operand."""
    with np.errstate(all="ignore"):
        return _range(
            summarise(as_row(values), settings.calibration_strategy_for_activation.detail), settings
        )


def _range(seen: Statistics, settings: LayerSettings) -> Range:
    method = settings.calibration_strategy_for_activation
    return Range.of(seen, method, settings.activation_bits, settings.activation_method.symmetric)


def _is_unsigned(rule: Rule) -> bool:
    return rule.output in (Output.UNSIGNED, Output.PROBABILITY)
