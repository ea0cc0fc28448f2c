"""The float model with the vendor's own roundings, for calibration that gives its ranges to the last bit.

The vendor sums convolutions in float64. ONNX Runtime's float32 moves a range by about 1e-6, which flips the
odd bias or multiplier, and in a deep network one flip spreads to most integers after it.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from math import prod
from operator import add

import numpy as np
from numpy.typing import ArrayLike

from npubench.models.builder import GraphBuilder
from npubench.models.graph import Array, Graph
from npubench.quant.expression import Expr
from npubench.quant.targets.noe.kernels import pooling, resize
from npubench.quant.targets.noe.kernels.filters import Window
from npubench.quant.targets.noe.network import Network
from npubench.quant.targets.noe.operators import Operator
from npubench.quant.targets.noe.rules import Rule
from npubench.quant.work import multiply_accumulates

# Storing a value for each kernel tap takes about as long as this many multiply-accumulates.
_MACS_IN_A_TAP = 16
# Large layers go in bands of rows that stay in cache.
_MOST_VALUES_IN_A_BAND = 1 << 20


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
    builder = GraphBuilder(graph.opset, reserved=graph.names(), sharing=True)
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


def _padded(x: Expr, window: Window) -> Expr:
    rank = len(window.strides)
    pads = [0, 0, *window.pads[:rank], 0, 0, *window.pads[rank:]]
    return x.apply("Pad", _integers(x, pads)) if any(pads) else x


def _every(x: Expr, starts: ArrayLike, counts: ArrayLike, steps: ArrayLike, axes: ArrayLike) -> Expr:
    """`counts` values along each of `axes`, `steps` apart."""
    ends = np.add(starts, np.multiply(np.subtract(counts, 1), steps)) + 1
    return x.apply("Slice", *(_integers(x, values) for values in (starts, ends, axes, steps)))


def _integers(beside: Expr, values: ArrayLike) -> Expr:
    return Expr.of(beside.builder, np.array(values, np.int64))


def _in_bands(compute: Callable[[slice], Expr], rows: int, values: int, axis: int) -> Expr:
    """`compute` for a few of `rows` at a time, where all at once would hold that many `values`."""
    step = max(1, rows * _MOST_VALUES_IN_A_BAND // max(values, 1))
    first, *rest = (compute(slice(start, start + step)) for start in range(0, rows, step))
    return first.apply("Concat", *rest, axis=axis) if rest else first


def _convolution(layer: Operator, x: Expr, graph: Graph) -> Expr:
    """ONNX Runtime has no float64 Conv. For each column of the kernel, one product sums over the channels and
    the kernel's rows. The columns' sums are then shifted and added."""
    weight, bias = layer.parameters
    inside, shape = graph.specs[layer.inputs[0]].shape, graph.specs[layer.outputs[0]].shape
    kernel, (batch, channels, *heights, width) = weight.shape[2:], shape
    window = Window.of(layer, kernel, inside[2:], shape[2:])
    depth, columns, rows = prod(weight.shape[1:-1]), kernel[-1], prod(heights)
    by_column = weight.reshape(channels, depth, columns).swapaxes(1, 2).reshape(window.group, -1, depth)
    matrix = Expr.of(x.builder, by_column).cast(np.float64)
    offsets = Expr.of(x.builder, bias.reshape(-1, 1, 1, 1).astype(np.float64))
    *padded, length = np.add(inside[2:], np.reshape(window.pads, (2, -1)).sum(axis=0)).tolist()
    x, met = (
        _padded(x, window).reshape([batch, inside[1], -1, length]),
        _rows_met(window, kernel, padded, heights),
    )

    def band(picked: slice) -> Expr:
        is_every_row = np.array_equal(met[:, picked], [range(prod(padded))])
        values = (x if is_every_row else x.take(met[:, picked], 2)).cast(np.float64)
        sums = matrix.apply("MatMul", values.reshape([batch, window.group, depth, -1]))
        sums = sums.reshape([batch, channels, columns, -1, length])
        if length == width and columns == window.strides[-1] == 1:
            return offsets + sums
        shifted = (
            _every(sums, (column, column * window.dilations[-1]), (1, width), (1, window.strides[-1]), (2, 4))
            for column in range(columns)
        )
        total: Expr = reduce(add, shifted, offsets)
        return total

    held = batch * rows * length * max(window.group * depth, channels * columns)
    return _in_bands(band, rows, held, axis=3).reshape(shape)


def _rows_met(window: Window, kernel: Sequence[int], inside: Sequence[int], outside: Sequence[int]) -> Array:
    """The row of the padded input that each row of the kernel meets, for each row of the output."""
    met = np.zeros((1, 1), np.int64)
    for axis, (size, count) in enumerate(zip(inside, outside, strict=True)):
        along = np.add.outer(
            np.arange(kernel[axis]) * window.dilations[axis], np.arange(count) * window.strides[axis]
        )
        met = (met[:, None, :, None] * size + along[:, None]).reshape(len(met) * len(along), -1)
    return met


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
    padded, axes = _padded(x, window), range(2, 2 + len(kernel))
    taps = (np.multiply(tap, window.dilations) for tap in product(*map(range, kernel)))
    total: Expr = reduce(add, (_every(padded, starts, outside, window.strides, axes) for starts in taps))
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
    corners = list(resize.corners(layer, inside, shape))

    def band(picked: slice) -> Expr:
        terms = (
            pixels.take(rows[picked], 1).take(columns, 2) * weights[picked, :, None]
            for rows, columns, weights in corners
        )
        total: Expr = reduce(add, terms)
        return total.cast(np.float32).transpose([0, 3, 1, 2])

    return _in_bands(band, shape[2], prod(shape), axis=2)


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
