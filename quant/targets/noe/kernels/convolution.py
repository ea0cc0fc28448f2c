"""Convolution and ConvTranspose with exact accumulators, on any CPU.

All integer kernels get uint8 on both sides: with int8 weights they saturate where the CPU lacks VNNI.
"""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from npubench.models.graph import Array
from npubench.quant.core.sums import (
    FLOAT32_WHOLE,
    Filter,
    Limits,
    accumulator_limits,
    exact_sums,
    goes_as_rows,
    sums_fit_int32,
)
from npubench.quant.core.values import Value, byte_zero, channels_last
from npubench.quant.core.window import SlidingWindow
from npubench.quant.targets.noe.kernels.activations import activate
from npubench.quant.targets.noe.rescale import Rescale, float32_factors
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
        rescale = self.rescale.rearranged(lambda part: part[channels])
        window = replace(self.window, group=len(channels)) if self.is_depthwise else self.window
        shape = (self.shape[0], len(channels), *self.shape[2:])
        return RescaledFilter(self.weight[channels], self.bias[channels], window, shape, rescale)


def convolve(step: NoeLayerPlan, x: Value, kernel: RescaledFilter) -> Value:
    """The fused QLinearConv where it is provably exact; otherwise exact sums, then a requantization."""
    if x.shuffled:
        whole, positions = x.shuffled
        if kernel.window.group == 1:
            weight = np.zeros(
                (kernel.shape[1], whole.shape[1], *kernel.weight.shape[2:]), kernel.weight.dtype
            )
            weight[:, positions] = kernel.weight
            return convolve(step, whole, replace(kernel, weight=weight))
        if kernel.is_depthwise and whole.shape == x.shape:
            return convolve(step, whole, kernel.only(np.argsort(positions))).channels(positions)

    lowest, highest = limits = accumulator_limits(x, kernel.weight, kernel.bias)
    activation, out = step.layer.activation, step.output
    # Past 2^24 the vendor's Relu rounds the accumulator, which the proof does not model.
    rounded = activation and (kernel.rescale.factor[highest > FLOAT32_WHOLE] * FLOAT32_WHOLE < 256).any()
    leaky = activation and activation.op == "LeakyRelu"
    if rounded or leaky or byte_zero(out) is None or not sums_fit_int32(x, kernel, limits):
        return _unfused(step, x, kernel, limits)

    worth_fusing = x.shape[1] >= _FEWEST_FUSED_CHANNELS or kernel.window.group > 1
    spare = _spare_channels(kernel) if worth_fusing else 0
    factors = float32_factors(kernel.rescale, lowest, highest, out, spare=spare)
    if factors is not None and np.isnan(factors).any():
        return _split(step, x, kernel, limits, factors)
    if factors is None or not worth_fusing:
        return _unfused(step, x, kernel, limits, factors)
    return _fused(step, x, kernel, factors)


def _spare_channels(kernel: RescaledFilter) -> int:
    if prod(kernel.shape) < _FEWEST_SPLIT_VALUES or not (kernel.window.group == 1 or kernel.is_depthwise):
        return 0
    return int(len(kernel.weight) * (_MOST_UNPROVED_POINTWISE if kernel.is_pointwise else _MOST_UNPROVED))


def _split(step: NoeLayerPlan, x: Value, kernel: RescaledFilter, limits: Limits, factors: Array) -> Value:
    """The channels that have a factor, fused, and then the others."""
    shape, unproved = kernel.shape, np.flatnonzero(np.isnan(factors))
    # Taking channels out of a depthwise layer's input would cost more than computing them twice.
    first = np.arange(shape[1]) if kernel.is_depthwise else np.flatnonzero(~np.isnan(factors))
    fused = _fused(step, x, kernel.only(first), np.nan_to_num(factors[first], nan=1))
    source = x.channels(unproved) if kernel.is_depthwise else x
    rest_limits = limits[0][unproved], limits[1][unproved]
    rest = _unfused(step, source, kernel.only(unproved), rest_limits).bytes
    assert rest
    positions = np.zeros(shape[1], np.intp)
    positions[first], positions[unproved] = np.arange(len(first)), len(first) + np.arange(len(unproved))
    rest, both = rest.transpose(channels_last(len(shape))[0]), len(first) + len(unproved)
    joined = fused.by_pixel(lambda data: data.apply("Concat", rest, axis=-1), (shape[0], both, *shape[2:]))
    return joined.channels(positions)


def _unfused(
    step: NoeLayerPlan, x: Value, kernel: RescaledFilter, limits: Limits, factors: Array | None = None
) -> Value:
    """`factors` are proved float32 factors, without which the product is taken in float64."""
    shape = kernel.shape
    rank, as_rows = len(shape) - 2, goes_as_rows(x, kernel)

    def per_channel(values: Array) -> Array:
        # Whole rows, because broadcasting along a short last axis is slow.
        return np.tile(values, (shape[-1], 1)) if as_rows else values.reshape(-1, *[1] * rank)

    total = exact_sums(step.layer.name, x, kernel, limits) + per_channel(kernel.bias)
    if factors is None:
        bound, rescale = float(np.abs(limits).max()), kernel.rescale.rearranged(per_channel)
        result = activate(step, total, bound, rescale, shape=shape, try_float32=False)
    else:
        scaled = total.cast(np.float32) * per_channel(factors)
        result = Value.rounding(scaled, step.output, shape, floor=step.layer.activation is not None)
    undo = channels_last(len(shape) if as_rows else 0)[1]
    return result.rearranged(lambda data: data.transpose(undo), shape)


def _fused(step: NoeLayerPlan, x: Value, kernel: RescaledFilter, factors: Array) -> Value:
    assert x.bytes
    out, shape = step.output, kernel.shape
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


def convolution(step: NoeLayerPlan, x: Value) -> Value:
    """A convolution with its fused activation."""
    assert step.weights
    weight = step.weights.values
    window = SlidingWindow.of(step.layer, weight.shape[2:], x.shape[2:], step.shape[2:])
    rescale = step.weights.scales.rescale
    return convolve(step, x, RescaledFilter(weight, step.weights.bias, window, step.shape, rescale))


def transposed_convolution(step: NoeLayerPlan, x: Value) -> Value:
    """A transposed convolution.

    One ordinary convolution gives each output phase its own channels, which are then interleaved.
    """
    assert step.weights
    options, rank = step.layer.attributes, len(x.shape) - 2
    strides = np.array(options.get("strides", [1] * rank))
    weight, reach = _phase_kernels(
        step.weights.values, strides, np.array(options.get("dilations", [1] * rank))
    )
    inside, outside, taps = np.array(x.shape[2:]), np.array(step.shape[2:]), np.array(weight.shape[2:])
    starts = np.array(options.get("pads", [0] * rank)[:rank])
    if "output_shape" in options or options.get("auto_pad", "").startswith("SAME"):
        total = np.maximum((inside - 1) * strides + reach + options.get("output_padding", 0) - outside, 0)
        starts = total // 2 if options.get("auto_pad") == "SAME_UPPER" else total - total // 2
    positions = np.maximum(-(-(starts + outside) // strides), inside)
    pads = [*(taps - 1).tolist(), *(positions - inside).tolist()]
    window = SlidingWindow([1] * rank, [1] * rank, pads, options.get("group", 1))
    bias = step.weights.bias.repeat(prod(strides))
    rescale = step.weights.scales.rescale.rearranged(lambda part: part.repeat(prod(strides)))
    batch, channels = step.shape[:2]
    shape = (batch, len(weight), *positions.tolist())
    phases = convolve(step, x, RescaledFilter(weight, bias, window, shape, rescale))
    order = [0, 1, *(axis for index in range(rank) for axis in (2 + rank + index, 2 + index))]
    return phases.rearranged(
        lambda data: (
            data.reshape([batch, channels, *strides, *positions])
            .transpose(order)
            .reshape([batch, channels, *(positions * strides)])
            .slice([0, 0, *starts], [batch, channels, *(starts + outside)])
        ),
        step.shape,
    )


def _phase_kernels(weight: Array, strides: Array, dilations: Array) -> tuple[Array, Array]:
    """The kernel of each (channel, phase), and how far the original kernel reaches."""
    reach = (np.array(weight.shape[2:]) - 1) * dilations + 1
    taps, rank = -(-reach // strides), len(strides)
    spread = np.zeros((*weight.shape[:2], *(taps * strides)), weight.dtype)
    spread[:, :, *map(slice, [0] * rank, reach, dilations)] = weight
    split = spread.reshape(*weight.shape[:2], *np.stack([taps, strides], axis=1).ravel())
    phases = split.transpose(0, *range(3, 2 + 2 * rank, 2), 1, *range(2, 2 + 2 * rank, 2))
    return np.flip(phases.reshape(-1, weight.shape[1], *taps), tuple(range(2, 2 + rank))), reach
