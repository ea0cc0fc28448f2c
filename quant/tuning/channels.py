"""Each tensor's channel axis, and the scale groups of channels that can only be rescaled together."""

from dataclasses import dataclass
from math import prod

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from npubench.models.graph import Array
from npubench.quant.core.layers import LINEAR, LayerGraph, Operator, reduced_axes
from npubench.quant.tuning.editing import wiring
from npubench.quant.tuning.operator_facts import facts_of


class ChannelAxes:
    """The channel axis of every tensor, inferred from the operators that write and read it.

    Tensors that only elementwise and similar layers separate share an axis. It is the last where a layer
    among them works on the last, as in a transformer, and none on axis 1. Otherwise it is axis 1.
    """

    def __init__(self, network: LayerGraph) -> None:
        graph = network.graph
        self._shapes = shapes = {name: spec.shape for name, spec in graph.specs.items()}
        ids = {name: index for index, name in enumerate(shapes)}
        links, stated = [], {"first": list[int](), "last": list[int]()}
        for layer in network.layers:
            facts, output = facts_of(layer), layer.outputs[0]
            own = [
                ids[name]
                for name in (*layer.reads, *layer.outputs)
                if name in ids and name not in graph.constants and len(shapes[name]) == len(shapes[output])
            ]
            if facts.channels:
                stated[facts.channels] += own
            elif facts.keeps_axes:
                links += [(ids[output], other) for other in own]
        pairs = np.array(links, int).reshape(-1, 2)
        labels = linked(pairs[:, 0], pairs[:, 1], len(ids))
        last = set(labels[stated["last"]]) - set(labels[stated["first"]])
        self._last = {name for name, label in zip(ids, labels, strict=True) if label in last}

    def axis(self, name: str) -> int:
        """The tensor's channel axis. One of fewer than two axes has a single channel."""
        return max(len(self._shapes[name]) - 1, 1) if name in self._last else 1

    def count(self, name: str) -> int:
        """The number of the tensor's channels."""
        shape = self._shapes[name]
        return shape[self.axis(name)] if len(shape) > 1 else 1

    def positions(self, name: str) -> int:
        """The number of values that one sample has in each channel: its pixels, or its tokens."""
        shape = self._shapes[name]
        return prod(shape[1:]) // self.count(name) if len(shape) > 1 else prod(shape)

    def is_mixer(self, layer: Operator) -> bool:
        """Whether the layer's weights can take up any scale of its input's and output's channels."""
        return layer.op in LINEAR and layer.axis == self.axis(layer.inputs[0]) == self.axis(layer.outputs[0])

    def match(self, first: str, second: str) -> bool:
        """Whether two tensors have the same batch, and as many channels at the same end."""
        one, other = ((self._shapes[x][:1], self.count(x), self.axis(x) == 1) for x in (first, second))
        return one == other and len(self._shapes[first]) > 1


@dataclass(frozen=True)
class ScaleGroups:
    """The channels that must share a scale for the model's function to stay the same.

    `labels` has the group of each channel of each tensor. The channels of group `fixed` cannot be rescaled.
    """

    labels: dict[str, Array]
    fixed: int
    count: int


def scale_groups(network: LayerGraph, axes: ChannelAxes) -> ScaleGroups:
    """Group the channels that scale-equivariant layers, sums and products connect."""
    graph, writers = network.graph, wiring(network)[0]
    ids, total = {}, 1
    for name in graph.specs:
        if name not in graph.constants:
            ids[name], total = np.arange(total, total + axes.count(name)), total + axes.count(name)
    pairs: list[tuple[Array, Array]] = []

    def fix(*names: str) -> None:
        pairs.extend((ids[name], 0 * ids[name]) for name in names if name in ids)

    fix(*graph.inputs, *graph.outputs)
    for layer in network.layers:
        if axes.is_mixer(layer):
            continue
        carried = _carried(layer, network, axes, writers)
        fix(*(name for name in layer.reads if name not in carried))
        outputs = [name for name in layer.outputs if name]
        if not carried or (layer.activation and not facts_of(layer.activation).scale_equivariant):
            fix(*outputs)
        if carried:
            results = np.concatenate([ids[name] for name in outputs])
            operands = np.concatenate([ids[name] for name in carried])
            pairs.append((operands, np.resize(results, len(operands))))
    first, second = (np.concatenate(side) for side in zip(*pairs, strict=True))
    labels = linked(first, second, total)
    groups = {name: labels[own] for name, own in ids.items()}
    return ScaleGroups(groups, int(labels[0]), int(labels.max()) + 1)


def linked(first: Array, second: Array, count: int) -> Array:
    """A label for each of `count` items, which is the same for those that the pairs connect."""
    links = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    labels: Array = connected_components(links, directed=False)[1]
    return labels


def _carried(
    layer: Operator, network: LayerGraph, axes: ChannelAxes, writers: dict[str, Operator]
) -> list[str]:
    """The inputs whose channels' scales come out in the layer's outputs."""
    graph, output = network.graph, layer.outputs[0]
    rank, axis = len(graph.specs[output].shape), axes.axis(output)
    variables = [name for name in layer.reads if name not in graph.constants]
    if rank < 2 or not variables:
        return []
    alike = [x for x in variables if axes.match(x, output) and len(graph.specs[x].shape) == rank]
    on_channels = layer.attributes.get("axis", 0) % rank == axis
    match layer.op:
        case "Concat" if on_channels and variables == layer.inputs:
            return variables
        case "Split" if on_channels and variables == layer.inputs[:1]:
            return variables
        case "Add" | "Sub" | "Max" | "Min" | "Concat" if alike == layer.inputs:
            return alike
        case "Mul" if len(set(layer.inputs)) == 2:
            gates = {x for x in alike if x in writers and facts_of(writers[x].activation or writers[x]).gate}
            return [name for name in alike if name not in gates][:1]
    reduced = reduced_axes(layer, graph) if layer.op == "ReduceMean" else []
    spatial_mean = reduced and {0, axes.axis(variables[0])}.isdisjoint(reduced)
    single = variables == layer.inputs[:1] and len(layer.outputs) == 1
    if single and (facts_of(layer).scale_equivariant or spatial_mean) and axes.match(variables[0], output):
        return variables
    return []
