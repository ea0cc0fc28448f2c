"""A convolution's exact sums, byte by byte, through whichever of ONNX Runtime's kernels is quickest."""

from collections.abc import Iterator
from math import prod

import numpy as np

from npubench.models.graph import Array
from npubench.quant.core.expression import Expr
from npubench.quant.targets.noe.kernels.filters import Filter
from npubench.quant.targets.noe.requantize import FLOAT32_WHOLE
from npubench.quant.targets.noe.values import Value, byte_zero, channels_last

_WEIGHT_ZERO = np.uint8(128)
# ConvInteger packs its weights on every run, which outweighs the sums where they meet few pixels.
_MOST_GATHERED_PIXELS, _FEWEST_GATHERED_CHANNELS = 1024, 64


def goes_as_rows(x: Value, kernel: Filter, shape: tuple[int, ...]) -> bool:
    """Whether `partial_sums` takes a matrix product, which leaves the channels last."""
    is_deep = prod(shape[2:]) <= _MOST_GATHERED_PIXELS and x.shape[1] >= _FEWEST_GATHERED_CHANNELS
    return kernel.is_pointwise or (is_deep and kernel.window.group == 1)


def partial_sums(x: Value, kernel: Filter, shape: tuple[int, ...]) -> Iterator[tuple[Expr, int]]:
    """Sums that make up the whole, and what each is worth."""
    builder, window, order = x.centred.builder, vars(kernel.window), channels_last(len(shape))[0]
    as_rows, fits_float32 = goes_as_rows(x, kernel, shape), kernel.weight[0].size * 255 * 128 <= FLOAT32_WHOLE
    if kernel.is_pointwise and x.format.bits > 8 and kernel.weight.dtype != np.int8:
        # One product in float64 takes less time than four of bytes and their joining.
        matrix = Expr.of(builder, kernel.weight.reshape(shape[1], -1).T).cast(np.float64)
        yield x.centred.transpose(order).cast(np.float64).apply("MatMul", matrix), 1
        return
    for data, zero, input_worth in _input_bytes(x):
        rows = _rows(data.transpose(order), zero, x.shape, kernel, shape) if as_rows else None
        for weight, weight_worth in _weight_bytes(kernel.weight):
            if rows:
                matrix_bytes = np.moveaxis(weight, 1, -1).reshape(shape[1], -1).T
                sums = rows.named(
                    builder.add("MatMulInteger", rows.name, matrix_bytes, zero, _WEIGHT_ZERO), np.int32
                )
            elif kernel.window.group > 1 and fits_float32:
                # ConvInteger would take the groups one by one.
                centred = data.cast(np.float32) - zero
                sums = centred.apply("Conv", weight.astype(np.float32) - _WEIGHT_ZERO, **window)
            else:
                sums = data.named(
                    builder.add("ConvInteger", data.name, weight, zero, _WEIGHT_ZERO, **window), np.int32
                )
            yield sums, input_worth * weight_worth


def _rows(
    pixels: Expr, zero: np.uint8, inside: tuple[int, ...], kernel: Filter, shape: tuple[int, ...]
) -> Expr:
    """For each output pixel, the channels of every pixel in its window. `pixels` has its channels last."""
    if kernel.is_pointwise:
        return pixels
    (batch, channels, *sizes), count = inside, prod(inside[2:])
    padding = np.full((batch, 1, channels), zero)
    listed = pixels.reshape([batch, count, channels]).apply("Concat", padding, axis=1)
    places, is_inside = kernel.window.places(
        kernel.weight.shape[2:], sizes, np.indices(shape[2:]).reshape(len(sizes), -1)
    )
    indices = np.where(is_inside, np.ravel_multi_index(tuple(places), sizes, mode="clip"), count)
    return listed.take(indices.T, 1).reshape([batch, *shape[2:], -1])


def _input_bytes(x: Value) -> Iterator[tuple[Expr, np.uint8, int]]:
    """q + zero as base-256 digits, each with its zero point and its worth."""
    zero = byte_zero(x.format)
    if x.bytes and zero is not None:
        yield x.bytes, zero, 1
        return
    (low, high), rest, worth = x.format.centred_limits, x.centred, 1
    while max(high, 0) - min(low, 0) > 255:
        upper = (rest * (1 / 256)).floor()
        yield (rest - upper * 256).cast(np.uint8), np.uint8(0), worth
        low, high, rest, worth = low >> 8, high >> 8, upper, worth << 8
    yield (rest - min(low, 0)).cast(np.uint8), np.uint8(-min(low, 0)), worth


def _weight_bytes(weight: Array) -> Iterator[tuple[Array, int]]:
    """The weights as base-256 digits from -128 to 127, each stored 128 higher, with their worth."""
    worth = 1
    while True:
        digit = weight.astype(np.int8)
        yield digit.view(np.uint8) ^ 128, worth
        if weight.dtype == np.int8 or not (weight := (weight - digit) >> 8).any():
            return
        worth <<= 8
