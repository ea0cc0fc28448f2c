"""Changing a network layer by layer, and writing it out as an ONNX graph again."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from npubench.models.graph import Array, Graph, Node, TensorSpec
from npubench.quant.core.layers import ADDED, LINEAR, LayerGraph, Operator, regroup_transposed


def wiring(network: LayerGraph) -> tuple[dict[str, Operator], dict[str, list[Operator]]]:
    """The layer that writes each tensor, and the layers that read it."""
    readers: dict[str, list[Operator]] = {name: [] for name in network.graph.specs}
    for layer in network.layers:
        for name in dict.fromkeys(layer.reads):
            readers[name].append(layer)
    return {name: layer for layer in network.layers for name in layer.outputs}, readers


def before_activation(layer: Operator) -> str:
    """The layer's result before its fused activation, if it has one."""
    return layer.activation.inputs[0] if layer.activation else layer.outputs[0]


def by_channel(values: Array, weight: Array) -> Array:
    """`values`, one for each output channel, shaped to multiply `weight`."""
    return values.reshape(-1, *[1] * (weight.ndim - 1))


def by_input_channel(values: Array, layer: Operator) -> Array:
    """`values`, one for each input channel, shaped to multiply the layer's weight."""
    weight, groups = layer.parameters[0], layer.attributes.get("group", 1)
    rows = np.repeat(values.reshape(groups, -1), len(weight) // groups, axis=0)
    return rows.reshape(*rows.shape, *[1] * (weight.ndim - 2))


class Editor:
    """A graph, built layer by layer. Linear layers are written from their `weight` and `bias`."""

    def __init__(self, network: LayerGraph) -> None:
        graph = network.graph
        self.graph: Graph = replace(graph, nodes=[], constants=dict(graph.constants), specs=dict(graph.specs))

    def tensor(self, stem: str, shape: tuple[int, ...]) -> str:
        """Declare a float tensor, under an unused name."""
        while stem in self.graph.specs:
            stem += "_"
        self.graph.specs[stem] = TensorSpec(stem, shape, np.dtype(np.float32))
        return stem

    def constant(self, stem: str, value: Array | float) -> str:
        """Add a float constant, under an unused name."""
        array = np.array(value, np.float32, order="C", copy=None)
        name = self.tensor(stem, array.shape)
        self.graph.constants[name] = array
        return name

    def node(self, owner: str, op: str, inputs: list[str], output: str, **attributes: object) -> str:
        """Add a node. `owner` is the name of the user's node that this one stands for."""
        self.graph.nodes.append(Node(f"{owner}{ADDED}{output}", op, inputs, [output], attributes))
        return output

    def depthwise(self, owner: str, source: str, output: str, weight: Array, bias: Array) -> str:
        """Add a depthwise convolution."""
        operands = [source, self.constant(f"{output}_w", weight), self.constant(f"{output}_b", bias)]
        return self.node(owner, "Conv", operands, output, group=len(weight), kernel_shape=weight.shape[2:])

    def add(self, layer: Operator) -> None:
        """Add a layer's nodes."""
        if layer.op not in LINEAR:
            self.graph.nodes += layer.source
            return
        (weight, bias), head, total = layer.parameters, layer.source[0], before_activation(layer)
        op, attributes = head.op, head.attributes
        if op == "ConvTranspose":
            weight = regroup_transposed(weight, attributes.get("group", 1))
        elif layer.op == "FullyConnected" and layer.axis == 1:
            op, attributes = "Gemm", {"transB": 1}
        operands = [
            layer.inputs[0],
            self.constant(f"{total}_w", weight.T if op == "MatMul" else weight),
            self.constant(f"{total}_b", bias),
        ]
        if op == "MatMul":
            product = self.tensor(f"{total}_product", self.graph.specs[total].shape)
            self.graph.nodes.append(Node(head.name, op, operands[:2], [product]))
            self.node(head.name, "Add", [product, operands[2]], total)
        else:
            self.graph.nodes.append(Node(head.name, op, operands, [total], attributes))
        if layer.activation:
            self.graph.nodes.append(layer.source[-1])

    def finish(self) -> Graph:
        """The graph, without what its outputs do not need."""
        graph = self.graph.subgraph(self.graph.outputs)
        used = graph.names()
        return replace(graph, specs={name: graph.specs[name] for name in graph.specs if name in used})


def with_layers(network: LayerGraph, layers: Iterable[Operator]) -> Graph:
    """The network's graph, with these layers in place of its own."""
    editor = Editor(network)
    for layer in layers:
        editor.add(layer)
    return editor.finish()
