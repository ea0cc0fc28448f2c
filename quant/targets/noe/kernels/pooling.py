"""Averages and sums over windows or whole axes."""

from dataclasses import replace
from functools import reduce
from math import prod

import numpy as np

from npubench.models.graph import Array, Graph, Node
from npubench.quant.targets.noe.kernels.convolution import Filter, Window, convolve
from npubench.quant.targets.noe.requantize import requantize, wide_enough
from npubench.quant.targets.noe.rescale import Rescale
from npubench.quant.targets.noe.step import Step
from npubench.quant.targets.noe.values import Value

# Pooling has an 8-bit multiplier, however wide its activations are.
_POOL_BITS = 8


def reduced_axes(node: Node, graph: Graph) -> list[int]:
    rank = len(graph.specs[node.inputs[0]].shape)
    if node.op.startswith("Global"):
        return list(range(2, rank))
    axes = list(graph.constants.get(node.input(1), node.attributes.get("axes", [])))
    every = [] if node.attributes.get("noop_with_empty_axes") else range(rank)
    return sorted(int(axis) % rank for axis in axes or every)


def is_spatial_mean(node: Node, graph: Graph) -> bool:
    """Whether the vendor reads this ReduceMean as a pooling layer, in either layout."""
    shape, axes = graph.specs[node.inputs[0]].shape, reduced_axes(node, graph)
    small = len(shape) in (3, 4) or (len(shape) == 5 and prod(shape[axis] for axis in axes) <= 256)
    return small and axes in (list(range(1, len(shape) - 1)), list(range(2, len(shape))))


def global_average(step: Step, x: Value) -> Value:
    count = prod(x.shape) // prod(step.shape)
    return _summed(step, x, Rescale.fit(np.float32(1) / np.float32(count), _POOL_BITS))


def reduction(step: Step, x: Value) -> Value:
    count = prod(x.shape) // prod(step.shape) if step.layer.op == "ReduceMean" else 1
    ratio = np.float32(1 / count) * (step.output.scale / x.format.scale)
    return _summed(step, x, Rescale.fit(ratio, step.output.bits))


def _summed(step: Step, x: Value, rescale: Rescale) -> Value:
    bound = prod(x.shape) // prod(step.shape) * x.format.magnitude
    axes = reduced_axes(step.layer, step.graph)
    total = x.centred.cast(wide_enough(bound)).reduce("ReduceSum", axes) if axes else x.centred
    return requantize(total.reshape(step.shape), bound, rescale, step.output, step.shape)


def average_pool(step: Step, x: Value) -> Value:
    kernel, channels = tuple(step.layer.attributes["kernel_shape"]), x.shape[1]
    window = replace(Window.of(step.layer, kernel, x.shape[2:], step.shape[2:]), group=channels)
    counts = _counts(step, x, kernel, window)
    ones = np.ones((channels, 1, *kernel), np.int8)
    if np.ptp(counts) == 0:
        rescale = Rescale.fit(np.full(channels, np.float32(1) / counts.max()), _POOL_BITS)
        return convolve(step, x, Filter(ones, np.zeros(channels, np.int64), rescale, window), step.shape)
    # Float32 holds a sum of up to 256 16-bit values; taking the bytes apart is not worth it for borders.
    total = x.centred.apply("Conv", ones, **vars(window))
    bound = prod(kernel) * x.format.magnitude
    return requantize(total, bound, Rescale.fit(np.float32(1) / counts, _POOL_BITS), step.output, step.shape)


def _counts(step: Step, x: Value, kernel: tuple[int, ...], window: Window) -> Array:
    """What each window's sum is divided by."""
    if step.layer.attributes.get("count_include_pad"):
        return np.array(prod(kernel), np.float32)
    inside = []
    for axis, (size, count) in enumerate(zip(x.shape[2:], step.shape[2:], strict=True)):
        first = np.arange(count) * window.strides[axis] - window.pads[axis]
        taps = first[:, None] + np.arange(kernel[axis]) * window.dilations[axis]
        inside.append(((taps >= 0) & (taps < size)).sum(axis=1))
    return np.maximum(reduce(np.multiply.outer, inside), 1).astype(np.float32)
