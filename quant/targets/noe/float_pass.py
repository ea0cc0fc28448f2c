"""The float model with the vendor's own roundings, for calibration that gives its ranges to the last bit.

The vendor sums convolutions in float64. ONNX Runtime's float32 moves a range by about 1e-6, which flips the
odd bias or multiplier, and in a deep network one flip spreads to most integers after it.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from math import prod
from operator import add

import numpy as np
from numpy.typing import ArrayLike

from npubench.models.builder import GraphBuilder
from npubench.models.graph import Graph
from npubench.quant.expression import Expr
from npubench.quant.targets.noe.kernels import pooling, resize
from npubench.quant.targets.noe.kernels.filters import Window
from npubench.quant.targets.noe.network import Network
from npubench.quant.targets.noe.operators import Operator
from npubench.quant.targets.noe.rules import Rule
from npubench.quant.work import multiply_accumulates

# Storing a value for each kernel tap takes about as long as this many multiply-accumulates.
_MACS_IN_A_TAP = 16


def cost(network: Network) -> int:
    """Of one sample, in multiply-accumulates."""
    graph = network.graph
    taps = sum(
        graph.specs[layer.outputs[0]].size * (1 if layer.weight is None else prod(layer.weight.shape[2:]))
        for layer in network.layers
    )
    return _MACS_IN_A_TAP * taps + sum(multiply_accumulates(node, graph) for node in graph.nodes)


def vendor_float_graph(network: Network) -> Graph:
    """Has every layer's outputs, under their own names. Run it without graph optimisations."""
    graph = network.graph
    builder = GraphBuilder(graph.opset, reserved=graph.names())
    builder.graph.inputs, builder.graph.specs = graph.inputs, graph.specs
    builder.graph.constants.update(graph.constants)
    unrounded: dict[str, Expr] = {}
    for layer, rule in zip(network.layers, network.rules, strict=True):
        compute = _formula(layer, rule, graph)
        if compute is None:
            builder.graph.nodes += layer.source
            continue
        x = Expr(builder, layer.inputs[0], np.dtype(np.float32))
        if layer.op == "Convolution":
            # One convolution's float64 result reaches the next as it is, unless a Relu rounds it.
            result = _activated(layer, compute(layer, unrounded.get(x.name, x), graph))
            unrounded[layer.outputs[0]] = result
        else:
            result = _activated(layer, compute(layer, x, graph).cast(np.float32))
        builder.add("Identity", result.cast(np.float32).name, output=layer.outputs[0])
    return builder.graph


def _activated(layer: Operator, x: Expr) -> Expr:
    if layer.activation is None:
        return x
    if layer.activation.op == "LeakyRelu":
        return x.apply("Max", 0) + x.apply("Min", 0) * float(layer.activation.attributes.get("alpha", 0.01))
    return x.clip(0, 6) if layer.activation.op == "Relu6" else x.cast(np.float32).apply("Relu")


def _formula(layer: Operator, rule: Rule, graph: Graph) -> Callable[[Operator, Expr, Graph], Expr] | None:
    if rule.kernel is None or graph.specs[layer.outputs[0]].dtype != np.float32:
        return None
    if rule.kernel is pooling.global_average:
        return _global_average
    if layer.op == "Resize":
        return _bilinear if layer.attributes.get("mode") == "linear" else None
    return _FORMULAS.get(layer.op)


def _taps(
    x: Expr, window: Window, kernel: tuple[int, ...], outside: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], Expr]]:
    """Each position in the kernel, in row order, with the input values that it meets."""
    rank = len(kernel)
    if any(window.pads):
        x = x.apply(
            "Pad",
            Expr.of(x.builder, np.array([0, 0, *window.pads[:rank], 0, 0, *window.pads[rank:]], np.int64)),
        )
    if prod(kernel) == prod(window.strides) == 1:
        yield (0,) * rank, x
        return

    def integers(values: ArrayLike) -> Expr:
        return Expr.of(x.builder, np.array(values, np.int64))

    axes, steps, span = (
        integers(range(2, 2 + rank)),
        integers(window.strides),
        (np.array(outside) - 1) * window.strides + 1,
    )
    for tap in product(*map(range, kernel)):
        starts = np.multiply(tap, window.dilations)
        yield tap, x.apply("Slice", integers(starts), integers(starts + span), axes, steps)


def _convolution(layer: Operator, x: Expr, graph: Graph) -> Expr:
    (weight, bias), inside, shape = (
        layer.parameters,
        graph.specs[layer.inputs[0]].shape,
        graph.specs[layer.outputs[0]].shape,
    )
    window = Window.of(layer, weight.shape[2:], inside[2:], shape[2:])
    depthwise, groups = len(weight) == window.group == inside[1], window.group
    per_channel = (-1, *[1] * (len(shape) - 2)) if depthwise else (groups, -1, 1)
    total = Expr.of(x.builder, bias.reshape(per_channel).astype(np.float64))
    for tap, values in _taps(x.cast(np.float64) if depthwise else x, window, weight.shape[2:], shape[2:]):
        at_tap = np.moveaxis(weight, (0, 1), (-2, -1))[tap]
        if depthwise:
            total += values * at_tap.reshape(per_channel)
        else:
            matrix = Expr.of(x.builder, at_tap.reshape(groups, -1, weight.shape[1])).cast(np.float64)
            total += matrix.apply(
                "MatMul", values.cast(np.float64).reshape([shape[0], groups, weight.shape[1], -1])
            )
    return total.reshape(shape)


def _fully_connected(layer: Operator, x: Expr, graph: Graph) -> Expr:
    weight, bias = layer.parameters
    return x.cast(np.float64).apply("MatMul", Expr.of(x.builder, weight.T).cast(np.float64)) + bias


def _batch_norm(layer: Operator, x: Expr, graph: Graph) -> Expr:
    after = len(graph.specs[layer.inputs[0]].shape) - 1 - layer.axis
    weight, bias = (part.reshape(-1, *[1] * after) for part in layer.parameters)
    return x * weight + bias


def _average_pool(layer: Operator, x: Expr, graph: Graph) -> Expr:
    kernel = tuple(layer.attributes["kernel_shape"])
    inside, outside = graph.specs[layer.inputs[0]].shape[2:], graph.specs[layer.outputs[0]].shape[2:]
    window = Window.of(layer, kernel, inside, outside)
    total: Expr = reduce(add, (values for _, values in _taps(x, window, kernel, outside)))
    return total / pooling.window_counts(layer, window, inside, outside)


def _global_average(layer: Operator, x: Expr, graph: Graph) -> Expr:
    """The vendor adds one value after another, as CumSum does."""
    inside, shape = graph.specs[layer.inputs[0]].shape, graph.specs[layer.outputs[0]].shape
    axes, count = pooling.reduced_axes(layer, graph), prod(inside) // prod(shape)
    rows = x.transpose([*axes, *(axis for axis in range(len(inside)) if axis not in axes)]).reshape(
        [count, -1]
    )
    return (rows.apply("CumSum", Expr.of(x.builder, np.int64(0))).take(count - 1, 0) / count).reshape(shape)


def _bilinear(layer: Operator, x: Expr, graph: Graph) -> Expr:
    inside, shape = graph.specs[layer.inputs[0]].shape, graph.specs[layer.outputs[0]].shape
    pixels = x.transpose([0, 2, 3, 1]).cast(np.float64)
    terms = (
        pixels.take(columns, 2).take(rows, 1) * weights[..., None]
        for rows, columns, weights in resize.corners(layer, inside, shape)
    )
    total: Expr = reduce(add, terms)
    return total.cast(np.float32).transpose([0, 3, 1, 2])


def _hard_sigmoid(layer: Operator, x: Expr, graph: Graph) -> Expr:
    options: dict[str, float] = layer.attributes
    return (x * options.get("alpha", 0.2) + options.get("beta", 0.5)).clip(0, 1)


_FORMULAS: dict[str, Callable[[Operator, Expr, Graph], Expr]] = {
    "AveragePool": _average_pool,
    "BatchNorm": _batch_norm,
    "Convolution": _convolution,
    "FullyConnected": _fully_connected,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda layer, x, graph: x * (x + 3).clip(0, 6) / 6,
    # A Div by a constant has become a Mul by its reciprocal.
    "Mul": lambda layer, x, graph: x * x.named(layer.inputs[1]),
    "ScalarMul": _batch_norm,
    "Sigmoid": lambda layer, x, graph: (
        Expr.of(x.builder, np.float32(1)) / ((x * -1).cast(np.float64).apply("Exp").cast(np.float32) + 1)
    ),
    "Tanh": lambda layer, x, graph: x.cast(np.float64).apply("Tanh"),
}
