"""Which channels can be rescaled without changing the model's function, and which must move together."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from npubench.models.graph import Array, Graph, TensorSpec
from npubench.quant.targets.noe.kernels import pooling
from npubench.quant.targets.noe.network import LayerGraph
from npubench.quant.targets.noe.operators import LINEAR, Operator
from npubench.quant.tuning.editing import wiring

# f(s * x) = s * f(x) for a positive s, channel by channel.
_HOMOGENEOUS = frozenset(
    {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LeakyRelu", "MaxPool", "PRelu", "Relu", "Resize"}
    | {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
)
_GATES = frozenset({"HardSigmoid", "Sigmoid", "Relu6"})


@dataclass(frozen=True)
class Ties:
    """`groups` numbers each channel along axis 1 of each tensor. Channels with one number share one scale,
    and those numbered `fixed` keep theirs."""

    groups: dict[str, Array]
    fixed: int
    count: int


def channel_count(spec: TensorSpec) -> int:
    return spec.shape[1] if len(spec.shape) > 1 else 1


def is_channel_mixer(layer: Operator) -> bool:
    """Whether the layer's weights can take up any scale of its input's and output's channels."""
    return layer.op in LINEAR and layer.axis == 1


def tie_channels(network: LayerGraph) -> Ties:
    graph, writers = network.graph, wiring(network)[0]
    ids, total = {}, 1
    for name, spec in graph.specs.items():
        if name not in graph.constants:
            channels = channel_count(spec)
            ids[name], total = np.arange(total, total + channels), total + channels
    pairs: list[tuple[Array, Array]] = []

    def fix(*names: str) -> None:
        pairs.extend((ids[name], 0 * ids[name]) for name in names if name in ids)

    fix(*graph.inputs, *graph.outputs)
    for layer in network.layers:
        if is_channel_mixer(layer):
            continue
        carried = _carried(layer, graph, writers)
        fix(*(name for name in layer.reads if name not in carried))
        outputs = [name for name in layer.outputs if name]
        if not carried or (layer.activation and layer.activation.op == "Relu6"):
            fix(*outputs)
        if carried:
            results = np.concatenate([ids[name] for name in outputs])
            operands = np.concatenate([ids[name] for name in carried])
            pairs.append((operands, np.resize(results, len(operands))))
    first, second = (np.concatenate(side) for side in zip(*pairs, strict=True))
    labels = linked(first, second, total)
    return Ties({name: labels[own] for name, own in ids.items()}, int(labels[0]), int(labels.max()) + 1)


def linked(first: Array, second: Array, count: int) -> Array:
    """A number for each of `count` items, which is the same for those that the pairs connect."""
    links = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    labels: Array = connected_components(links, directed=False)[1]
    return labels


def _carried(layer: Operator, graph: Graph, writers: dict[str, Operator]) -> list[str]:
    """The inputs whose channels' scales come out in the layer's outputs."""
    shape = graph.specs[layer.outputs[0]].shape
    variables = [name for name in layer.reads if name not in graph.constants]
    if len(shape) < 2 or not variables:
        return []
    alike = [
        name
        for name in variables
        if graph.specs[name].shape[:2] == shape[:2] and len(graph.specs[name].shape) == len(shape)
    ]
    on_channels = layer.attributes.get("axis", 0) % len(shape) == 1
    match layer.op:
        case "Concat" if on_channels and variables == layer.inputs:
            return variables
        case "Split" if on_channels and variables == layer.inputs[:1]:
            return variables
        case "Add" | "Sub" | "Max" | "Min" | "Concat" if alike == layer.inputs:
            return alike
        case "Mul" if len(set(layer.inputs)) == 2:
            kinds = {
                name: (writers[name].activation or writers[name]).op for name in alike if name in writers
            }
            return [name for name in alike if kinds.get(name) not in _GATES][:1]
    spatial_mean = layer.op == "ReduceMean" and min(pooling.reduced_axes(layer, graph), default=0) > 1
    single = variables == layer.inputs[:1] and len(layer.outputs) == 1
    if single and (layer.op in _HOMOGENEOUS or spatial_mean):
        return variables if graph.specs[variables[0]].shape[:2] == shape[:2] else []
    return []
