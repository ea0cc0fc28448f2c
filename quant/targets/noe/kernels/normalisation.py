"""InstanceNorm, GroupNorm and LayerNorm at 8 bits, which pass through a coarse hidden int8 tensor."""

from functools import cache
from math import ceil, log2, prod, sqrt

import numpy as np

from npubench.models.graph import Array, Graph, Node
from npubench.quant.formats import Format, integer_limits
from npubench.quant.targets.noe.kernels.products import scale_and_shift
from npubench.quant.targets.noe.settings import LayerSettings
from npubench.quant.targets.noe.step import Step
from npubench.quant.targets.noe.values import Value, look_up

# Bytes have a variance of at most 128^2, and the kernel scales it by up to 16.
_LARGEST_VARIANCE = 16 * 128**2


def group_size(layer: Node, graph: Graph) -> int:
    """How many values share a mean and a variance."""
    shape = graph.specs[layer.inputs[0]].shape
    if layer.op == "LayerNorm":
        return shape[-1]
    return prod(shape[1:]) // int(layer.attributes.get("num_groups", shape[1]))


def hidden_format(size: int, settings: LayerSettings) -> Format:
    """Covers the most standard deviations that one of `size` values can lie from their mean."""
    reach = sqrt(size) * 2.0 ** _narrowing(size)
    scale = Format.covering(-reach, reach, settings.activation_method, 8, signed=True).scale
    return Format(scale, 0, 8, signed=True)


def normalise(step: Step, x: Value) -> Value:
    size = group_size(step.layer, step.graph)
    shift = ceil(log2(size)) - 4
    shift += shift % 2
    rows = x.raw().reshape([-1, size])
    total = rows.cast(np.float32 if size <= 1 << 16 else np.float64).reduce("ReduceSum", [1])
    distance = rows - (total.cast(np.float64) / size).round().cast(np.float32)
    squares = (distance * distance).cast(np.float64).reduce("ReduceSum", [1])
    variance = (squares * 2.0**-shift).floor()
    gain = look_up(variance, _inverse_roots(), (prod(x.shape) // size, 1)).cast(np.float32)
    hidden = (distance * (gain * 2.0 ** -(8 + shift // 2 + _narrowing(size)))).round()
    return scale_and_shift(step, hidden.clip(*integer_limits(8, signed=True)).reshape(x.shape), 128)


def _narrowing(size: int) -> int:
    return ceil(log2(127.5 / sqrt(size) / 4)) if sqrt(size) > 127 else 0


@cache
def _inverse_roots() -> Array:
    """About 32768 / sqrt(v), as the vendor interpolates it between 193 points from 1 to 4."""
    points = np.minimum(np.rint(32768 / np.sqrt(np.arange(64, 257) / 64)), 32767).astype(np.int64)
    variance = np.maximum(np.arange(_LARGEST_VARIANCE + 1), 1)
    halvings = (np.frexp(variance)[1].astype(np.int64) - 1) // 2
    entry, between = np.divmod(variance << 21 - 2 * halvings, 1 << 15)
    left, right = points[entry - 64], points[entry - 63]
    fine = (left << 16) - 2 * (left - right) * between >> halvings
    roots: Array = (fine + (1 << 15) >> 16).astype(np.uint16)
    return roots
