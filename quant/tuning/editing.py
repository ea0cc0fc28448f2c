"""Changing a network layer by layer, and writing it out as an ONNX graph again."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from npubench.models.graph import Array, Graph, Node, TensorSpec
from npubench.quant.targets.noe.network import LayerGraph, parse
from npubench.quant.targets.noe.operators import LINEAR, Operator


def wiring(network: LayerGraph) -> tuple[dict[str, Operator], dict[str, list[Operator]]]:
    """The layer that writes each tensor, and the layers that read it."""
    readers: dict[str, list[Operator]] = {name: [] for name in network.graph.specs}
    for layer in network.layers:
        for name in dict.fromkeys(layer.reads):
            readers[name].append(layer)
    return {name: layer for layer in network.layers for name in layer.outputs}, readers


def before_activation(layer: Operator) -> str:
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
    """Collects layers in order. Linear layers are written from their `weight` and `bias`."""

    def __init__(self, network: LayerGraph) -> None:
        graph = network.graph
        self.graph: Graph = replace(graph, nodes=[], constants=dict(graph.constants), specs=dict(graph.specs))

    def tensor(self, stem: str, shape: tuple[int, ...]) -> str:
        while stem in self.graph.specs:
            stem += "_"
        self.graph.specs[stem] = TensorSpec(stem, shape, np.dtype(np.float32))
        return stem

    def constant(self, stem: str, value: Array | float) -> str:
        array = np.array(value, np.float32, order="C", copy=None)
        name = self.tensor(stem, array.shape)
        self.graph.constants[name] = array
        return name

    def node(self, owner: str, op: str, inputs: list[str], output: str, **attributes: object) -> str:
        """`owner` is the name of the user's node that this one stands for."""
        self.graph.nodes.append(Node(f"{owner}{_ADDED}{output}", op, inputs, [output], attributes))
        return output

    def depthwise(self, owner: str, source: str, output: str, weight: Array, bias: Array) -> str:
        operands = [source, self.constant(f"{output}_w", weight), self.constant(f"{output}_b", bias)]
        return self.node(owner, "Conv", operands, output, group=len(weight), kernel_shape=weight.shape[2:])

    def add(self, layer: Operator) -> None:
        if layer.op not in LINEAR:
            self.graph.nodes += layer.source
            return
        (weight, bias), head, total = layer.parameters, layer.source[0], before_activation(layer)
        op, attributes = head.op, head.attributes
        if op == "ConvTranspose":
            grouped = weight.reshape(attributes.get("group", 1), -1, *weight.shape[1:]).swapaxes(1, 2)
            weight = grouped.reshape(-1, *grouped.shape[2:])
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

    def finish(self) -> LayerGraph:
        graph = self.graph.subgraph(self.graph.outputs)
        used = graph.names()
        return parse(replace(graph, specs={name: graph.specs[name] for name in graph.specs if name in used}))


# Joins an added node's owner to what makes its name unique. No ONNX exporter writes this character.
_ADDED = "\x1f"


def owner_of(name: str) -> str:
    """The name of the user's node behind a node of an edited graph."""
    return name.partition(_ADDED)[0]


def with_layers(network: LayerGraph, layers: Iterable[Operator]) -> LayerGraph:
    editor = Editor(network)
    for layer in layers:
        editor.add(layer)
    return editor.finish()
