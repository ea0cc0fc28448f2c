"""A convolution's exact sums, byte by byte, through whichever of ONNX Runtime's kernels is quickest."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from npubench.errors import UnsupportedError
from npubench.models.graph import Array
from npubench.quant.core.expression import Expr
from npubench.quant.core.values import Value, byte_zero, channels_last
from npubench.quant.core.window import SlidingWindow

#: Each channel's smallest and largest accumulator.
Limits = tuple[Array, Array]
#: float32 holds every whole number up to this.
FLOAT32_WHOLE = 1 << 24
_INT32_LARGEST = (1 << 31) - 1
_WEIGHT_ZERO = np.uint8(128)
# ConvInteger packs its weights on every run, which outweighs the sums where they meet few pixels.
_MOST_GATHERED_PIXELS, _FEWEST_GATHERED_CHANNELS = 1024, 64


@dataclass(frozen=True)
class Filter:
    """An integer convolution: whole-number weights and biases, their window and the output's shape."""

    weight: Array
    bias: Array
    window: SlidingWindow
    shape: tuple[int, ...]

    @property
    def is_depthwise(self) -> bool:
        """Whether each channel is a group."""
        return 1 < self.window.group == len(self.weight) and self.weight.shape[1] == 1

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a plain matrix product over the channels."""
        return self.weight[0, 0].size == 1 and self.window == SlidingWindow.plain(self.weight.ndim - 2)


def accumulator_limits(x: Value, weight: Array, bias: Array) -> Limits:
    """Each channel's smallest and largest accumulator, over all possible inputs."""
    rows = weight.reshape(len(weight), -1)
    positive = np.maximum(rows, 0).sum(axis=1, dtype=np.int64)
    negative = rows.sum(axis=1, dtype=np.int64) - positive
    low, high = x.format.centred_limits
    low, high = min(low, 0), max(high, 0)
    return positive * low + negative * high + bias, positive * high + negative * low + bias


def wide_enough(bound: float) -> type[np.floating]:
    """The narrowest float type that holds every whole number up to `bound`."""
    return np.float32 if bound <= FLOAT32_WHOLE else np.float64


def sums_fit_int32(x: Value, kernel: Filter, limits: Limits) -> bool:
    """Whether one product of bytes gives the sums, whose `accumulator_limits` are `limits`."""
    return x.bytes is not None and kernel.weight.dtype == np.int8 and np.abs(limits).max() <= _INT32_LARGEST


def goes_as_rows(x: Value, kernel: Filter) -> bool:
    """Whether `exact_sums` takes a matrix product, which leaves the channels last."""
    is_deep = prod(kernel.shape[2:]) <= _MOST_GATHERED_PIXELS and x.shape[1] >= _FEWEST_GATHERED_CHANNELS
    return kernel.is_pointwise or (is_deep and kernel.window.group == 1)


def exact_sums(name: str, x: Value, kernel: Filter, limits: Limits) -> Expr:
    """The accumulators of the layer `name` before its bias, in a type that holds them after it too."""
    if _goes_in_float32(kernel, (limits[1] - limits[0]).max()):
        sums = x.centred.apply("Conv", kernel.weight, **vars(kernel.window))
        return sums.cast(wide_enough(max(np.abs(limits).max(), abs(kernel.bias).max())))
    if _largest_byte_sum(kernel) > _INT32_LARGEST:
        raise UnsupportedError(f"{name} sums more values for each output than can be simulated (65,793).")
    (first, _), *others = _partial_sums(x, kernel)
    total = first.cast(np.int32 if sums_fit_int32(x, kernel, limits) else np.float64)
    for term, worth in others:
        total += term.cast(np.float64) * worth
    return total


def _goes_in_float32(kernel: Filter, largest: int) -> bool:
    """ConvInteger takes groups one by one. Float32 is exact where no partial sum can pass 2^24."""
    return kernel.window.group > 1 and largest <= FLOAT32_WHOLE


def _largest_byte_sum(kernel: Filter) -> int:
    return prod(kernel.weight.shape[1:]) * 255 * 128


def _partial_sums(x: Value, kernel: Filter) -> Iterator[tuple[Expr, int]]:
    """Sums that make up the whole, and what each is worth."""
    builder, window, order = x.centred.builder, vars(kernel.window), channels_last(len(x.shape))[0]
    as_rows = goes_as_rows(x, kernel)
    if kernel.is_pointwise and x.format.bits > 8 and kernel.weight.dtype != np.int8:
        # One product in float64 takes less time than four of bytes and their joining.
        matrix = Expr.of(builder, kernel.weight.reshape(kernel.shape[1], -1).T).cast(np.float64)
        yield x.centred.transpose(order).cast(np.float64).apply("MatMul", matrix), 1
        return
    digits = list(_weight_bytes(kernel.weight))
    for data, zero, input_worth in _input_bytes(x):
        rows = _im2col(data.transpose(order), zero, x.shape, kernel) if as_rows else None
        for weight, weight_worth in digits:
            if rows:
                matrix_bytes = np.moveaxis(weight, 1, -1).reshape(kernel.shape[1], -1).T
                sums = rows.apply("MatMulInteger", matrix_bytes, zero, _WEIGHT_ZERO)
            elif _goes_in_float32(kernel, _largest_byte_sum(kernel)):
                centred = data.cast(np.float32) - zero
                sums = centred.apply("Conv", weight - np.float32(_WEIGHT_ZERO), **window)
            else:
                sums = data.apply("ConvInteger", weight, zero, _WEIGHT_ZERO, **window)
            yield sums, input_worth * weight_worth


def _im2col(pixels: Expr, zero: np.uint8, inside: tuple[int, ...], kernel: Filter) -> Expr:
    """For each output pixel, the channels of every pixel in its window. `pixels` has its channels last."""
    if kernel.is_pointwise:
        return pixels
    (batch, channels, *sizes), count = inside, prod(inside[2:])
    padding = np.full((batch, 1, channels), zero)
    listed = pixels.reshape([batch, count, channels]).apply("Concat", padding, axis=1)
    outputs = np.indices(kernel.shape[2:]).reshape(len(sizes), -1)
    places, is_inside = kernel.window.places(kernel.weight.shape[2:], sizes, outputs)
    indices = np.where(is_inside, np.ravel_multi_index(tuple(places), sizes, mode="clip"), count)
    return listed.take(indices.T, 1).reshape([batch, *kernel.shape[2:], -1])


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
