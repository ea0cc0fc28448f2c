"""Rewrites of matrix products, reductions and element-wise arithmetic."""

from functools import reduce

import numpy as np

from npubench.models.builder import GraphBuilder
from npubench.models.graph import Graph, Node

_HIGHEST_POWER = 16


def gemm(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a Gemm in the form of PyTorch's Linear.

    Only the form of PyTorch's Linear is sure to become an InnerProduct. ncnn's own Gemm layer misreads the
    flat blob that a batch of one leaves.
    """
    attributes, constants, addend = node.attributes, graph.constants, node.input(2)
    alpha, beta = attributes.get("alpha", 1.0), attributes.get("beta", 1.0)
    if attributes.get("transA") or node.inputs[1] not in constants:
        return None
    weight = constants[node.inputs[1]] if attributes.get("transB") else constants[node.inputs[1]].T
    bias = constants.get(addend) if addend else np.zeros(len(weight), weight.dtype)
    if bias is None or (bias.ndim == 2 and len(bias) > 1):
        return None
    if (alpha, beta, bias.shape) == (1, 1, (len(weight),)) and (addend or attributes.get("transB")):
        return None
    bias = np.broadcast_to(bias, (1, len(weight)))[0]
    return builder.add("Gemm", node.inputs[0], alpha * weight, beta * bias, transB=1)


def reduction(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Give a reduction's single axis twice.

    pnnx loses an axis that is given alone as an input, and keeps one that is given twice.
    """
    axes = graph.constants.get(node.input(1))
    if axes is None or axes.size != 1:
        return None
    return builder.add(node.op, node.inputs[0], axes.repeat(2), **node.attributes)


def axis_by_axis(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a ReduceMax or ReduceMin as one for each axis.

    pnnx knows a maximum or minimum over one axis at a time.
    """
    x, axes = node.inputs[0], graph.constants.get(node.input(1), node.attributes.get("axes", ()))
    if len(axes) < 2:
        return None
    for axis in axes:
        x = builder.reduce(node.op, x, [int(axis)])
    return builder.reshape(x, graph.specs[node.outputs[0]].shape)


def pairwise(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a Max or Min of many operands as a chain.

    pnnx drops every operand of a Max or Min after the second.
    """
    if len(node.inputs) < 3:
        return None
    return reduce(lambda first, second: builder.add(node.op, first, second), node.inputs)


def power(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a whole power as products.

    ncnn goes through a logarithm, which a negative base does not have.
    """
    x, exponent = node.inputs[0], graph.constants.get(node.inputs[1])
    if exponent is None or exponent.size != 1 or graph.specs[x].shape != graph.specs[node.outputs[0]].shape:
        return None
    if exponent.item() in (1, 2) or abs(exponent.item()) not in range(1, _HIGHEST_POWER + 1):
        return None
    product = reduce(lambda first, second: builder.add("Mul", first, second), [x] * abs(int(exponent.item())))
    return product if exponent.item() > 0 else builder.add("Reciprocal", product)


def mean(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a Mean as a sum and a division."""
    total = reduce(lambda first, second: builder.add("Add", first, second), node.inputs)
    return builder.add("Div", total, np.float32(len(node.inputs)))


def softsign(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a Softsign as x / (1 + |x|)."""
    x = node.inputs[0]
    divisor = builder.add("Add", builder.add("Abs", x), np.float32(1))
    # pnnx would turn a Div back into the layer that ncnn lacks.
    return builder.add("Mul", x, builder.add("Reciprocal", divisor))


def softplus(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a Softplus as max(x, 0) + softplus(-|x|). ncnn's exponential overflows from 89 on."""
    x = node.inputs[0]
    tail = builder.add("Softplus", builder.add("Neg", builder.add("Abs", x)))
    return builder.add("Add", builder.add("Relu", x), tail)


def lp_normalization(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite an LpNormalization as a division by the norm."""
    x, axis = node.inputs[0], node.attributes.get("axis", -1)
    # The axis goes twice for the reason given in `reduction`.
    norm = builder.reduce(f"ReduceL{node.attributes.get('p', 2)}", x, [axis, axis])
    # A vector of zeros stays zero.
    return builder.add("Div", x, builder.add("Clip", norm, np.finfo(np.float32).tiny))


def softmax_guard(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Drop the Where that guards a Softmax.

    PyTorch's attention replaces a Softmax's NaNs, which only a row that is masked entirely has.
    """
    producers, weights = graph.producers(), node.inputs[2]
    test, source = producers.get(node.inputs[0]), producers.get(weights)
    if not (test and source and (test.op, test.inputs, source.op) == ("IsNaN", [weights], "Softmax")):
        return None
    if graph.specs[weights].shape != graph.specs[node.outputs[0]].shape:
        return None
    return builder.copy(source, source.inputs)[0]
