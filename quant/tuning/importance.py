"""A rough guide to how much noise in each channel disturbs the outputs.

Squared gains are carried backwards as if all channels were independent. That drifts over many layers, but
holds well enough between the neighbours that compete for one channel's scale.
"""

from collections import defaultdict
from math import prod

import numpy as np

from npubench.models.graph import Array, Tensors
from npubench.quant.core.layers import LayerGraph, Operator
from npubench.quant.tuning.channels import ChannelAxes
from npubench.quant.tuning.operator_facts import facts_of

# A channel's mean square, as a share of its peak's square.
_TYPICAL = 0.3


def channel_importance(network: LayerGraph, axes: ChannelAxes, peaks: Tensors) -> Tensors:
    """For each tensor, the outputs' squared error for a unit of squared error in each channel."""
    specs = network.graph.specs
    found: defaultdict[str, Array] = defaultdict(lambda: np.zeros(1))
    for name in network.graph.outputs:
        size = np.mean(peaks[name] ** 2) if name in peaks else 1
        found[name] = np.full(axes.count(name), 1 / (axes.count(name) * size + 1e-30))
    for layer in reversed(network.layers):
        after = np.concatenate(
            [np.broadcast_to(found[name], axes.count(name)) for name in layer.outputs if name]
        )
        after = after * facts_of(layer.activation or layer).squared_slope
        start = 0
        for name in layer.reads:
            count = axes.count(name)
            if axes.is_mixer(layer) and name == layer.inputs[0]:
                own = _through_weights(layer, after)
            elif layer.op == "Concat" and start + count <= len(after):
                own, start = after[start : start + count], start + count
            else:
                own = after if len(after) == count else np.full(count, after.sum() / count)
            if facts_of(layer).averages:
                own = own * specs[layer.outputs[0]].size / specs[name].size
            if layer.op == "Mul":
                own = own * prod(_mean_square(network, peaks, x, count) for x in layer.inputs if x != name)
            found[name] = found[name] + own
    return {name: np.broadcast_to(found[name], own.shape[2]) for name, own in peaks.items()}


def _through_weights(layer: Operator, after: Array) -> Array:
    weight, groups = layer.parameters[0], layer.attributes.get("group", 1)
    squares = np.square(weight).reshape(groups, len(weight) // groups, weight.shape[1], -1).sum(axis=3)
    return np.ravel(after.reshape(groups, 1, -1) @ squares)


def _mean_square(network: LayerGraph, peaks: Tensors, name: str, channels: int) -> Array | float:
    if name in network.graph.constants:
        return float(np.mean(np.square(network.graph.constants[name], dtype=np.float64)))
    if name not in peaks:
        return _TYPICAL
    # A gate's peaks are those before its Relu6.
    squares: Array = _TYPICAL * np.mean(np.minimum(abs(peaks[name]).max(axis=0), 6) ** 2, axis=0)
    return squares if len(squares) == channels else float(squares.mean())
