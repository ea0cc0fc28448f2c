"""A model as a vendor's layers: ONNX nodes restated as operators, with their weights taken out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from npubench.models.graph import Array, Graph, Node

#: In the name of a node that an edit added, this follows the name of the user's node.
ADDED = "\x1f"
LINEAR = frozenset({"Convolution", "ConvTranspose", "FullyConnected"})


@dataclass
class Operator(Node):
    """One layer of the vendor's graph. `source` holds the ONNX nodes that compute the same in float.

    `weight` has the output channel first, and `axis` is where that channel lies in the output. `activation`
    is a fused Relu, Relu6 or LeakyRelu.
    """

    source: list[Node] = field(default_factory=list)
    weight: Array | None = None
    bias: Array | None = None
    axis: int = 1
    activation: Node | None = None

    @property
    def parameters(self) -> tuple[Array, Array]:
        """The weight and bias of a layer that has them."""
        assert self.weight is not None
        assert self.bias is not None
        return self.weight, self.bias

    def weighted(
        self, op: str, weight: Array, bias: Array | None, axis: int, operand: str = ""
    ) -> "Operator":
        """This layer as `op`, with these parameters and one operand."""
        weight = weight.astype(np.float32, copy=False)
        bias = np.zeros(1, np.float32) if bias is None else bias.astype(np.float32).reshape(-1)
        bias = np.broadcast_to(bias, len(weight))
        return replace(self, op=op, inputs=[operand or self.inputs[0]], weight=weight, bias=bias, axis=axis)

    def graph(self, whole: Graph) -> Graph:
        """This layer as a float model of its own."""
        return lone_graph(whole, self.source, self.outputs, self.reads)


@dataclass(frozen=True)
class LayerGraph:
    """A model after a vendor's fusions.

    `graph` computes it in float, and holds every tensor that `layers` read or write.
    """

    graph: Graph
    layers: list[Operator]

    @property
    def activations(self) -> list[str]:
        """The float inputs and layer outputs, which need a range."""
        outputs = (name for layer in self.layers for name in layer.outputs if name)
        return [name for name in (*self.graph.inputs, *outputs) if self.graph.specs[name].is_float]


def lone_graph(
    whole: Graph, nodes: Sequence[Node], outputs: Iterable[str], operands: Iterable[str] = ()
) -> Graph:
    """Some nodes as a float model of their own. It also holds `operands`, which a parser may have added."""
    inner = {name for node in nodes for name in node.outputs}
    reads = dict.fromkeys([*operands, *(name for node in nodes for name in node.reads)])
    return replace(
        whole,
        nodes=list(nodes),
        inputs=[name for name in reads if name not in inner and name not in whole.constants],
        outputs=list(filter(None, outputs)),
        constants={name: whole.constants[name] for name in reads if name in whole.constants},
        specs={name: whole.specs[name] for name in (*reads, *inner) if name in whole.specs},
    )


def owner_of(name: str) -> str:
    """The name of the user's node behind a node of an edited graph."""
    return name.partition(ADDED)[0]


def regroup_transposed(weight: Array, groups: int) -> Array:
    """A ConvTranspose's weight with the output channel first. Applied again, it gives ONNX's layout back."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])


def has_constant_parameters(node: Node, graph: Graph) -> bool:
    """Whether a node reads one float tensor, and then only constants."""
    parameters = filter(None, node.inputs[1:])
    return (
        bool(node.inputs)
        and all(name in graph.constants for name in parameters)
        and graph.specs[node.inputs[0]].is_float
    )


def as_operator(node: Node, source: list[Node], graph: Graph) -> Operator:
    """A node with its weights taken out. One that has none keeps its ONNX operator."""
    operator = Operator(**vars(node), source=source)
    if not has_constant_parameters(node, graph) or not any(node.inputs[1:]):
        return operator
    known = [graph.constants[name] for name in node.inputs[1:] if name]
    first, second = known[0], known[1] if len(known) > 1 else None
    shape, options = graph.specs[node.inputs[0]].shape, node.attributes
    match node.op:
        case "Conv":
            return operator.weighted("Convolution", first, second, 1)
        case "ConvTranspose":
            return operator.weighted(node.op, regroup_transposed(first, options.get("group", 1)), second, 1)
        case "Gemm" if not options.get("transA") and (second is None or second.shape[:-1] in ((), (1,))):
            weight = (first if options.get("transB") else first.T) * np.float32(options.get("alpha", 1))
            bias = None if second is None else second * np.float32(options.get("beta", 1))
            return operator.weighted("FullyConnected", weight, bias, 1)
        case "MatMul" if first.ndim == 2 and len(shape) >= 2:
            return operator.weighted("FullyConnected", first.T, None, len(shape) - 1)
        case "BatchNormalization" if not options.get("training_mode") and len(node.outputs) == 1:
            gamma, beta, mean, variance = known
            gain = gamma / np.sqrt(variance + np.float32(options.get("epsilon", 1e-5)))
            return operator.weighted("BatchNorm", gain, beta - mean * gain, 1)
        case "InstanceNormalization":
            return operator.weighted("InstanceNorm", first, second, 1)
        case "GroupNormalization" if first.size == shape[1]:
            return operator.weighted("GroupNorm", first.reshape(-1), second, 1)
        case "LayerNormalization" if first.shape == shape[options.get("axis", -1) :] == shape[-1:]:
            single = not any(node.outputs[1:])
            return operator.weighted("LayerNorm", first, second, len(shape) - 1) if single else operator
    return operator


def reduced_axes(node: Node, graph: Graph) -> list[int]:
    """The axes that a reduction or a global pooling removes."""
    rank = len(graph.specs[node.inputs[0]].shape)
    if node.op.startswith("Global"):
        return list(range(2, rank))
    axes = list(graph.constants.get(node.input(1), node.attributes.get("axes", [])))
    every = [] if node.attributes.get("noop_with_empty_axes") else range(rank)
    return sorted(int(axis) % rank for axis in axes or every)
