"""Convolution with exact accumulators, on any CPU.

All integer kernels get uint8 on both sides: with int8 weights they saturate where the CPU lacks VNNI.
"""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from npubench.models.graph import Array
from npubench.quant.core.sums import (
    FLOAT32_WHOLE,
    Filter,
    accumulator_limits,
    exact_sums,
    goes_as_rows,
    sums_fit_int32,
)
from npubench.quant.core.values import Value, byte_zero, channels_last
from npubench.quant.targets.noe.kernels.activations import activate
from npubench.quant.targets.noe.requantize import float32_factors
from npubench.quant.targets.noe.rescale import Rescale
from npubench.quant.targets.noe.step import NoeLayerPlan

# With channels last, gathering the windows of an image's three channels takes longer than the sums do.
_FEWEST_FUSED_CHANNELS = 5
# Channels that fail the proof are computed on their own, where the layer is large and they are few enough.
_FEWEST_SPLIT_VALUES = 20_000
_MOST_UNPROVED = 1 / 12
_MOST_UNPROVED_POINTWISE = 1 / 2


@dataclass(frozen=True)
class RescaledFilter(Filter):
    """A filter with the rescale of each output channel."""

    rescale: Rescale

    def only(self, channels: Array) -> "RescaledFilter":
        """The filter for some output channels."""
        rescale = Rescale(self.rescale.multiplier[channels], self.rescale.shift[channels])
        window = replace(self.window, group=len(channels)) if self.is_depthwise else self.window
        return RescaledFilter(self.weight[channels], self.bias[channels], window, rescale)


def convolve(step: NoeLayerPlan, x: Value, kernel: RescaledFilter, shape: tuple[int, ...]) -> Value:
    """The fused QLinearConv where it is provably exact; otherwise exact sums, then a requantization."""
    if x.shuffled:
        whole, positions = x.shuffled
        if kernel.window.group == 1:
            weight = np.zeros((shape[1], whole.shape[1], *kernel.weight.shape[2:]), kernel.weight.dtype)
            weight[:, positions] = kernel.weight
            return convolve(step, whole, replace(kernel, weight=weight), shape)
        if kernel.is_depthwise and whole.shape == x.shape:
            return convolve(step, whole, kernel.only(np.argsort(positions)), shape).channels(positions)

    lowest, highest = limits = accumulator_limits(x, kernel.weight, kernel.bias)
    activation, out = step.layer.activation, step.output
    # Past 2^24 the vendor's Relu rounds the accumulator, which the proof does not model.
    rounded = activation and (kernel.rescale.factor[highest > FLOAT32_WHOLE] * FLOAT32_WHOLE < 256).any()
    leaky = activation and activation.op == "LeakyRelu"
    if rounded or leaky or byte_zero(out) is None or not sums_fit_int32(x, kernel, limits):
        return _unfused(step, x, kernel, shape, limits)

    worth_fusing = x.shape[1] >= _FEWEST_FUSED_CHANNELS or kernel.window.group > 1
    spare = _spare_channels(kernel, shape) if worth_fusing else 0
    factors = float32_factors(kernel.rescale, lowest, highest, out, spare=spare)
    if factors is not None and np.isnan(factors).any():
        return _split(step, x, kernel, shape, limits, factors)
    if factors is None or not worth_fusing:
        return _unfused(step, x, kernel, shape, limits, factors)
    return _fused(step, x, kernel, shape, factors)


def _spare_channels(kernel: RescaledFilter, shape: tuple[int, ...]) -> int:
    if prod(shape) < _FEWEST_SPLIT_VALUES or not (kernel.window.group == 1 or kernel.is_depthwise):
        return 0
    return int(shape[1] * (_MOST_UNPROVED_POINTWISE if kernel.is_pointwise else _MOST_UNPROVED))


def _split(
    step: NoeLayerPlan,
    x: Value,
    kernel: RescaledFilter,
    shape: tuple[int, ...],
    limits: tuple[Array, Array],
    factors: Array,
) -> Value:
    """The channels that have a factor, fused, and then the others."""
    unproved = np.flatnonzero(np.isnan(factors))
    # Taking channels out of a depthwise layer's input would cost more than computing them twice.
    first = np.arange(shape[1]) if kernel.is_depthwise else np.flatnonzero(~np.isnan(factors))

    def shape_of(channels: int) -> tuple[int, ...]:
        return (shape[0], channels, *shape[2:])

    fused = _fused(step, x, kernel.only(first), shape_of(len(first)), np.nan_to_num(factors[first], nan=1))
    source = x.channels(unproved) if kernel.is_depthwise else x
    rest_limits = limits[0][unproved], limits[1][unproved]
    rest = _unfused(step, source, kernel.only(unproved), shape_of(len(unproved)), rest_limits).bytes
    assert rest
    positions = np.zeros(shape[1], np.intp)
    positions[first], positions[unproved] = np.arange(len(first)), len(first) + np.arange(len(unproved))
    order, undo = channels_last(len(shape))
    joined = fused.rearranged(
        lambda data: data.transpose(order).apply("Concat", rest.transpose(order), axis=-1).transpose(undo),
        shape_of(len(first) + len(unproved)),
    )
    return joined.channels(positions)


def _unfused(
    step: NoeLayerPlan,
    x: Value,
    kernel: RescaledFilter,
    shape: tuple[int, ...],
    limits: tuple[Array, Array],
    factors: Array | None = None,
) -> Value:
    """`factors` are proved float32 factors, without which the product is taken in float64."""
    bound = float(np.abs(limits).max())
    activation, out, rescale = step.layer.activation, step.output, kernel.rescale
    rank, as_rows = len(shape) - 2, goes_as_rows(x, kernel, shape)

    def per_channel(values: Array) -> Array:
        # Whole rows, because broadcasting along a short last axis is slow.
        return np.tile(values, (shape[-1], 1)) if as_rows else values.reshape(-1, *[1] * rank)

    total = exact_sums(step.layer.name, x, kernel, shape, limits) + per_channel(kernel.bias)
    if factors is None:
        rescale = Rescale(per_channel(rescale.multiplier), per_channel(rescale.shift))
        result = activate(step, total, bound, rescale, activation, shape=shape, try_float32=False)
    else:
        result = Value.rounding(
            total.cast(np.float32) * per_channel(factors), out, shape, activation is not None
        )
    undo = channels_last(len(shape) if as_rows else 0)[1]
    return result.rearranged(lambda data: data.transpose(undo), shape)


def _fused(
    step: NoeLayerPlan, x: Value, kernel: RescaledFilter, shape: tuple[int, ...], factors: Array
) -> Value:
    assert x.bytes
    out = step.output
    one, zeros = np.float32(1), (byte_zero(x.format), byte_zero(out))
    assert zeros[0] is not None
    assert zeros[1] is not None
    # Depthwise kernels widen before they multiply, so they can have the faster int8 weights.
    weight, zero = (
        (kernel.weight, np.int8(0))
        if kernel.is_depthwise
        else (kernel.weight.view(np.uint8) ^ 128, np.uint8(128))
    )
    order, undo = channels_last(len(shape))
    pixels = x.bytes.transpose(order)
    operands = (pixels.name, one, zeros[0], weight, factors, np.full(len(weight), zero), one, zeros[1])
    # ONNX Runtime would put channels last by itself, but in a time that grows with the square of the nodes.
    options = {"domain": "com.microsoft", "channels_last": 1, **vars(kernel.window)}
    name = pixels.builder.add("QLinearConv", *operands, kernel.bias.astype(np.int32), **options)
    result = pixels.named(name).transpose(undo)
    return Value.saturating(result, out, shape, floor=step.layer.activation is not None)
