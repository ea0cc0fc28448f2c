"""Operators in the nodes that PyTorch exports for them at older opsets, which vendors' compilers know."""

from collections.abc import Callable

import numpy as np

from npubench.models.builder import GraphBuilder
from npubench.models.graph import Graph, Node


def _layer_normalization(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """ONNX's own definition squares the input before it is centred, which loses the variance in fp16."""
    x, spec = node.inputs[0], graph.specs[node.inputs[0]]
    if any(node.outputs[1:]):
        return None
    rank = len(spec.shape)
    axes = range(node.attributes.get("axis", -1) % rank - rank, 0)
    centred = builder.add("Sub", x, builder.reduce("ReduceMean", x, axes))
    variance = builder.reduce("ReduceMean", builder.add("Pow", centred, spec.dtype.type(2)), axes)
    epsilon = spec.dtype.type(node.attributes.get("epsilon", 1e-5))
    normal = builder.add("Div", centred, builder.add("Sqrt", builder.add("Add", variance, epsilon)))
    scaled = builder.add("Mul", normal, node.inputs[1])
    return builder.add("Add", scaled, node.inputs[2]) if node.input(2) else scaled


def _gelu(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    if node.attributes.get("approximate") == "tanh":
        return None
    x, number = node.inputs[0], graph.specs[node.inputs[0]].dtype.type
    gate = builder.add("Add", builder.add("Erf", builder.add("Div", x, number(np.sqrt(2)))), number(1))
    return builder.add("Mul", builder.add("Mul", x, gate), number(0.5))


#: Each adds the nodes and gives their result, or None for a form that it does not cover.
DECOMPOSITIONS: dict[str, Callable[[GraphBuilder, Graph, Node], str | None]] = {
    "Gelu": _gelu,
    "LayerNormalization": _layer_normalization,
}
