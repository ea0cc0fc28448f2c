"""Moving and scaling each channel so that all of a tensor's channels fill its one range."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from npubench.models.graph import Array, Tensors
from npubench.quant.targets.noe.network import LayerGraph
from npubench.quant.targets.noe.operators import Operator
from npubench.quant.tuning.channels import Ties, is_channel_mixer, linked, tie_channels
from npubench.quant.tuning.editing import by_channel, by_input_channel, wiring, with_layers
from npubench.quant.tuning.importance import channel_importance
from npubench.quant.tuning.tails import Tails, fit_tails

# A tensor's range is its channels' largest reach. This norm stands in for that, and has a gradient.
_NORM = 24
_MOST_GAIN = 256
_MOST_LOPSIDED = 4
_LEAST_WORTH = 0.002


def centre(network: LayerGraph, peaks: Tensors) -> tuple[LayerGraph, Tensors]:
    """Put each channel's middle at zero, wherever the layers that read it can undo that in their biases."""
    graph, readers = network.graph, wiring(network)[1]
    movable: set[str] = set()
    for layer in reversed(network.layers):
        name = layer.outputs[0]
        if name not in graph.outputs and all(
            _reads_no_padding(reader) or (_is_plain_sum(reader, network) and reader.outputs[0] in movable)
            for reader in readers.get(name, ())
        ):
            movable.add(name)
    moved: dict[str, Array] = {}
    layers = []
    for layer in network.layers:
        name = layer.outputs[0]
        if is_channel_mixer(layer):
            weight, bias = layer.parameters
            if layer.inputs[0] in moved:
                lost = weight * by_input_channel(moved[layer.inputs[0]], layer)
                bias = bias + lost.reshape(len(weight), -1).sum(axis=1)
            if name in movable and name in peaks and not layer.activation:
                below, above = peaks[name].mean(axis=1)
                moved[name] = (above - below) / 2
                bias = bias - moved[name]
            layer = replace(layer, bias=bias)
        elif parts := [moved[operand] for operand in layer.inputs if operand in moved]:
            moved[name] = np.sum(parts, axis=0)
        layers.append(layer)
    sides = np.array([1, -1]).reshape(2, 1, 1)
    return with_layers(network, layers), {
        name: own + sides * moved.get(name, 0) for name, own in peaks.items()
    }


def _reads_no_padding(layer: Operator) -> bool:
    padded = any(layer.attributes.get("pads", ())) or layer.attributes.get("auto_pad", "").startswith("SAME")
    return is_channel_mixer(layer) and layer.op != "ConvTranspose" and not padded


def _is_plain_sum(layer: Operator, network: LayerGraph) -> bool:
    shapes = {network.graph.specs[name].shape for name in layer.reads}
    return layer.op == "Add" and not layer.activation and len(shapes) == 1


def equalize(network: LayerGraph, peaks: Tensors) -> tuple[LayerGraph, Tensors]:
    ties, tails = tie_channels(network), fit_tails(network, peaks)
    needs = {name: _need(each) for name, each in tails.items()}
    worth = _worth(ties, tails, channel_importance(network, peaks)) if needs else np.zeros(0)
    scales = _solve(ties, needs, worth, _bounds(network, ties, tails))
    layers = []
    for layer in network.layers:
        if is_channel_mixer(layer):
            weight, bias = layer.parameters
            before, after = (scales[ties.groups[name]] for name in (layer.inputs[0], layer.outputs[0]))
            weight = weight * by_channel(after, weight) / by_input_channel(before, layer)
            layer = replace(layer, weight=weight, bias=bias * after)
        layers.append(layer)
    return with_layers(network, layers), {
        name: own * scales[ties.groups[name]] for name, own in peaks.items()
    }


def _need(tails: Tails) -> Array:
    """The share of the tensor's range that each channel needs."""
    reach = tails.reach
    sides = np.sqrt(np.mean(reach**2, axis=1, keepdims=True))
    need = (reach / np.maximum(sides, sides.max() / _MOST_LOPSIDED + 1e-30)).max(axis=0)
    # A channel that never rose above zero has no rounding error to lose, and may yet wake up.
    need = np.where(need > 1e-4 * need.max(), need / (need.max() + 1e-30), 1)
    # The fewer values a sample has in a channel, the less its reach can be trusted.
    trusted: Array = np.maximum(need, 1 / _MOST_GAIN) ** (1 - 0.75 / np.sqrt(1 + tails.positions / 150))
    return trusted


def _bounds(network: LayerGraph, ties: Ties, tails: Mapping[str, Tails]) -> Array:
    """The least and most logarithm of each group's scale."""
    bounds = np.tile(np.log([1 / _MOST_GAIN, _MOST_GAIN]), (ties.count, 1))
    for layer in network.layers:
        name = layer.outputs[0]
        if is_channel_mixer(layer) and layer.activation and layer.activation.op == "Relu6":
            # The 6 stays where it is, so a channel may grow only as long as it stays below.
            reach = tails[name].reach[1] if name in tails else 6
            bounds[ties.groups[name], 0] = 0
            np.minimum.at(bounds[:, 1], ties.groups[name], np.log(6 / np.clip(reach, 1e-6, 6)))
    bounds[ties.fixed] = 0
    return bounds


def _worth(ties: Ties, tails: Mapping[str, Tails], importance: Tensors) -> Array:
    """What each channel's rounding costs now. Only tensors that share scales need comparing."""
    costs = [importance[name] * own.reach.max(axis=1).sum() ** 2 for name, own in tails.items()]
    sizes = [len(own) for own in costs]
    tensor = np.repeat(np.arange(len(costs)), sizes)
    group = np.concatenate([ties.groups[name] for name in tails])
    free = group != ties.fixed
    family = linked(tensor[free], len(costs) + group[free], len(costs) + ties.count)[tensor]
    cost = np.nan_to_num(np.concatenate(costs), posinf=0)
    mean = (np.bincount(family, cost) / np.maximum(np.bincount(family), 1))[family]
    # The floor allows for how rough the importances are.
    worth: Array = cost / (mean + 1e-300) + _LEAST_WORTH
    return worth


def _solve(ties: Ties, needs: Mapping[str, Array], worth: Array, bounds: Array) -> Array:
    """The scales that make the channels' rounding errors, each times its `worth`, least in sum."""
    if not needs:
        return np.ones(ties.count)
    group = np.concatenate([ties.groups[name] for name in needs])
    sizes = [len(need) for need in needs.values()]
    tensor, starts = np.repeat(np.arange(len(needs)), sizes), np.cumsum([0, *sizes[:-1]])
    reach = np.log(np.concatenate(list(needs.values())))

    def error(logarithms: Array) -> tuple[float, Array]:
        scaled = reach + logarithms[group]
        top = np.maximum.reduceat(scaled, starts)
        share = np.exp(_NORM * (scaled - top[tensor]))
        total = np.add.reduceat(share, starts)
        span = top + np.log(total) / _NORM
        errors = worth * np.exp(2 * (span[tensor] - logarithms[group]))
        slopes = 2 * (share * (np.add.reduceat(errors, starts) / total)[tensor] - errors)
        return errors.sum(), np.bincount(group, slopes, ties.count)

    start = -np.bincount(group, reach, ties.count) / np.maximum(np.bincount(group, minlength=ties.count), 1)
    found = minimize(
        error, start.clip(*bounds.T), jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 300}
    )
    scales: Array = np.exp(found.x)
    return scales
