"""The range of each tensor that will be stored as integers."""

from collections.abc import Mapping

import numpy as np

from npubench.models.graph import Array
from npubench.quant.calibration.statistics import Statistics, as_row, summarise
from npubench.quant.core.plan import Range
from npubench.quant.targets.noe.network import NoeLayerGraph
from npubench.quant.targets.noe.settings import LayerSettings, OptimizerSettings


def tensor_settings(network: NoeLayerGraph, settings: OptimizerSettings) -> dict[str, LayerSettings]:
    """The settings behind each float input and layer output."""
    chosen = {name: settings.for_layer(name, "Input") for name in network.graph.inputs}
    for layer, rule in zip(network.layers, network.rules, strict=True):
        chosen |= dict.fromkeys(filter(None, layer.outputs), settings.for_layer(layer.name, *rule.types))
    return {name: own for name, own in chosen.items() if network.graph.specs[name].is_float}


def choose_ranges(
    network: NoeLayerGraph, settings: OptimizerSettings, statistics: Mapping[str, Statistics]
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
