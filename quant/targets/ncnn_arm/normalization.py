"""Softmax and the normalizations that round on the way. LayerNorm, RMSNorm and GroupNorm do not."""

import numpy as np

from npubench.models.graph import Array
from npubench.quant.targets.ncnn_arm import half
from npubench.quant.targets.ncnn_arm.functions import measured
from npubench.quant.targets.ncnn_arm.kernel import Kernel, Setup
from npubench.quant.targets.ncnn_arm.sums import Order, interleaved, pairs, total

_LOWEST = np.finfo(np.float16).min


def per_channel(values: Array, blob: Array) -> Array:
    """One value for each index of a blob's first axis, shaped to broadcast."""
    return values.reshape(-1, *[1] * (blob.ndim - 1))


def softmax(setup: Setup) -> Kernel:
    """Softmax over the layer's axis."""
    return lambda x: softmax_along(x, setup.layer.integer(0) % x.ndim, setup.flags.packing(len(x)))


def softmax_along(x: Array, axis: int, packing: int) -> Array:
    """Softmax is in fp16 whether or not fp16 arithmetic is on. `packing` is that of the first axis."""
    is_last = axis == x.ndim - 1
    x = np.moveaxis(x, axis, -1)
    powers = half.look_up(measured("exp"), x - x.max(-1, keepdims=True, initial=_LOWEST))
    addends, terms = powers, np.arange(x.shape[-1])
    order: Order = terms
    if is_last and (packing == 1 or x.ndim == 1):
        eights, fours = (len(terms) // width * width for width in (8, 4))
        lanes, spare = interleaved(terms[:eights], 8), interleaved(terms[eights:fours], 4)
        order = (terms[fours:], pairs(list(zip(spare, lanes[:4], lanes[4:], strict=True))))
    elif is_last:
        order = pairs(interleaved(terms, 8 // packing))
    elif axis == 0 and packing > 1:
        packs = powers.reshape(*x.shape[:-1], -1, packing)
        addends = total(packs, pairs(interleaved(terms[:packing], packing)))[..., 0]
        order = terms[: addends.shape[-1]]
    return np.moveaxis(half.multiply(powers, half.divide(1, total(addends, order))), -1, axis)


def batch_norm(setup: Setup) -> Kernel:
    """BatchNorm as one multiply-add with an fp16 scale and shift."""
    gain, mean, variance, bias = setup.weights
    deviation = np.sqrt(variance + setup.layer.number(1))
    scale = gain / np.where(deviation == 0, np.float32(1e-4), deviation)
    scale, shift = half.rounded(scale), half.rounded(bias - mean * scale)
    return lambda x: half.multiply_add(x, per_channel(scale, x), per_channel(shift, x))


def instance_norm(setup: Setup) -> Kernel:
    """The statistics are in float32, but the scale and shift that come of them are not."""
    gain, bias = setup.weights or (np.ones(1, np.float32), np.zeros(1, np.float32))

    def run(x: Array) -> Array:
        axes = tuple(range(1, x.ndim))
        mean = x.mean(axes, np.float64, keepdims=True).astype(np.float32)
        variance = np.square(x - mean).mean(axes, np.float64, keepdims=True)
        scale = per_channel(gain, x) / np.sqrt(variance + setup.layer.number(1, 1e-3))
        return half.multiply_add(x, half.rounded(scale), half.rounded(per_channel(bias, x) - mean * scale))

    return run
