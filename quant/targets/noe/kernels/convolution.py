"""Convolution with exact accumulators, on any CPU.

All integer kernels get uint8 on both sides: with int8 weights they saturate where the CPU lacks VNNI.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from npubench.errors import UnsupportedError
from npubench.models.graph import Array, Node
from npubench.quant.expression import Expr
from npubench.quant.targets.noe.kernels.activations import activate
from npubench.quant.targets.noe.requantize import FLOAT32_WHOLE, float32_factors
from npubench.quant.targets.noe.rescale import Rescale
from npubench.quant.targets.noe.step import Step
from npubench.quant.targets.noe.values import Value, byte_zero, channels_last

_INT32_LARGEST = (1 << 31) - 1


@dataclass(frozen=True)
class Window:
    """How a kernel moves over the spatial axes. `pads` lists all the starts, then all the ends."""

    strides: list[int]
    dilations: list[int]
    pads: list[int]
    group: int = 1

    @classmethod
    def of(
        cls, node: Node, kernel: tuple[int, ...], inside: tuple[int, ...], outside: tuple[int, ...]
    ) -> "Window":
        """The window of a node that takes spatial sizes `inside` to `outside`. The ends cover `ceil_mode`."""
        options, rank = node.attributes, len(kernel)
        strides, dilations = (np.array(options.get(key, [1] * rank)) for key in ("strides", "dilations"))
        needed = np.maximum(
            (np.array(outside) - 1) * strides + (np.array(kernel) - 1) * dilations + 1 - inside, 0
        )
        starts = {"SAME_UPPER": needed // 2, "SAME_LOWER": needed - needed // 2}.get(
            options.get("auto_pad", ""), np.array(options.get("pads", [0] * rank)[:rank])
        )
        pads = np.append(starts, np.maximum(needed - starts, 0))
        return cls(strides.tolist(), dilations.tolist(), pads.tolist(), options.get("group", 1))

    @classmethod
    def plain(cls, rank: int, group: int = 1) -> "Window":
        return cls([1] * rank, [1] * rank, [0] * 2 * rank, group)


@dataclass(frozen=True)
class Filter:
    """Whole-number weights and biases, and the rescale of each output channel."""

    weight: Array
    bias: Array
    rescale: Rescale
    window: Window


def convolution(step: Step, x: Value) -> Value:
    assert step.weights
    weight = step.weights.values
    window = Window.of(step.layer, weight.shape[2:], x.shape[2:], step.shape[2:])
    return convolve(
        step, x, Filter(weight, step.weights.bias, step.weights.scales.rescale, window), step.shape
    )


def transposed_convolution(step: Step, x: Value) -> Value:
    """One ordinary convolution gives each output phase its own channels, which are then interleaved."""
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
    window = replace(
        Window.plain(rank, options.get("group", 1)),
        pads=[*(taps - 1).tolist(), *(positions - inside).tolist()],
    )
    rescale = step.weights.scales.rescale
    bias, multiplier, shift = (
        np.repeat(part, prod(strides)) for part in (step.weights.bias, rescale.multiplier, rescale.shift)
    )
    batch, channels = step.shape[:2]
    shape = (batch, len(weight), *positions.tolist())
    phases = convolve(step, x, Filter(weight, bias, Rescale(multiplier, shift), window), shape)
    order = [0, 1, *(axis for index in range(rank) for axis in (2 + rank + index, 2 + index))]
    joined = (
        (phases.bytes or phases.centred)
        .reshape([batch, channels, *strides, *positions])
        .transpose(order)
        .reshape([batch, channels, *(positions * strides)])
        .slice([0, 0, *starts], [batch, channels, *(starts + outside)])
    )
    return (Value.from_bytes if phases.bytes else Value.from_centred)(joined, step.output, step.shape)


def _phase_kernels(weight: Array, strides: Array, dilations: Array) -> tuple[Array, Array]:
    """The kernel of each (channel, phase), and how far the original kernel reaches."""
    reach = (np.array(weight.shape[2:]) - 1) * dilations + 1
    taps, rank = -(-reach // strides), len(strides)
    spread = np.zeros((*weight.shape[:2], *(taps * strides)), weight.dtype)
    spread[(..., *map(slice, [0] * rank, reach, dilations))] = weight
    split = spread.reshape(*weight.shape[:2], *np.stack([taps, strides], axis=1).ravel())
    phases = split.transpose(0, *range(3, 2 + 2 * rank, 2), 1, *range(2, 2 + 2 * rank, 2))
    return np.flip(phases.reshape(-1, weight.shape[1], *taps), tuple(range(2, 2 + rank))), reach


def convolve(step: Step, x: Value, kernel: Filter, shape: tuple[int, ...]) -> Value:
    """The fused QLinearConv where it is provably exact; otherwise sums in int32, then a requantization."""
    lowest, highest = accumulator_limits(x, kernel.weight, kernel.bias)
    bound = float(max(-lowest.min(), highest.max()))
    activation, out = step.layer.activation, step.output
    simple = x.bytes and kernel.weight.dtype == np.int8 and bound <= _INT32_LARGEST
    if simple and byte_zero(out) is not None and not (activation and activation.op == "LeakyRelu"):
        # Past 2^24 the vendor's Relu rounds the accumulator, which the proof does not model.
        rounded = activation and (kernel.rescale.factor[highest > FLOAT32_WHOLE] * FLOAT32_WHOLE < 256).any()
        factors = None if rounded else float32_factors(kernel.rescale, lowest, highest, out)
        if factors is not None:
            return Value.saturating(
                _fused(step, x, kernel, factors), out, shape, floor=activation is not None
            )

    pointwise = (
        prod(kernel.weight.shape[2:]) == 1
        and kernel.window == Window.plain(len(shape) - 2)
        and len(shape) > 3
    )
    order, undo = channels_last(len(shape) if pointwise else 0)
    terms = list(_partial_sums(step, x, kernel, pointwise))
    total = terms[0][0].cast(np.int32 if simple else np.float64)
    for term, significance in terms[1:]:
        total += term.cast(np.float64) * significance

    def per_channel(values: Array) -> Array:
        # Whole rows, because broadcasting along a short last axis is slow.
        return np.tile(values, (shape[-1], 1)) if pointwise else values.reshape(-1, *[1] * (len(shape) - 2))

    rescale = Rescale(per_channel(kernel.rescale.multiplier), per_channel(kernel.rescale.shift))
    # The fused kernel's proof has just failed, or cannot apply, so float32 is not tried again.
    result = activate(
        step,
        total + per_channel(kernel.bias),
        max(bound, FLOAT32_WHOLE + 1),
        rescale,
        activation,
        shape=shape,
    )
    if result.bytes:
        return Value.from_bytes(result.bytes.transpose(undo), out, shape)
    return Value.from_centred(result.centred.transpose(undo), out, shape)


def accumulator_limits(x: Value, weight: Array, bias: Array) -> tuple[Array, Array]:
    """Each channel's smallest and largest accumulator, over all possible inputs."""
    rows = weight.reshape(len(weight), -1)
    positive = np.maximum(rows, 0).sum(axis=1, dtype=np.int64)
    negative = rows.sum(axis=1, dtype=np.int64) - positive
    low, high = x.format.centred_limits
    low, high = min(low, 0), max(high, 0)
    return positive * low + negative * high + bias, positive * high + negative * low + bias


def _fused(step: Step, x: Value, kernel: Filter, factors: Array) -> Expr:
    assert x.bytes
    one, zeros = np.float32(1), (byte_zero(x.format), byte_zero(step.output))
    assert zeros[0] is not None
    assert zeros[1] is not None
    # Depthwise kernels widen before they multiply, so they can have the faster int8 weights.
    depthwise = 1 < kernel.window.group == len(kernel.weight) and kernel.weight.shape[1] == 1
    weight, zero = (
        (kernel.weight, np.int8(0)) if depthwise else (kernel.weight.view(np.uint8) ^ 128, np.uint8(128))
    )
    operands = (x.bytes.name, one, zeros[0], weight, factors, np.full(len(weight), zero), one, zeros[1])
    name = x.bytes.builder.add("QLinearConv", *operands, kernel.bias.astype(np.int32), **vars(kernel.window))
    return x.bytes.named(name)


def _partial_sums(step: Step, x: Value, kernel: Filter, pointwise: bool) -> Iterator[tuple[Expr, int]]:
    """The int32 sums for each byte of the input with each byte of the weights, and what each is worth."""
    if prod(kernel.weight.shape[1:]) * 255 * 128 > _INT32_LARGEST:
        raise UnsupportedError(
            f"{step.layer.name} sums more values for each output than noe can simulate (65,793)."
        )
    builder = x.centred.builder
    for data, zero, input_worth in _input_bytes(x):
        for weight, weight_worth in _weight_bytes(kernel.weight):
            if pointwise:
                rows = data.transpose(channels_last(len(x.shape))[0]).name
                name = builder.add(
                    "MatMulInteger", rows, weight.reshape(len(weight), -1).T, zero, np.uint8(128)
                )
            else:
                name = builder.add(
                    "ConvInteger", data.name, weight, zero, np.uint8(128), **vars(kernel.window)
                )
            yield data.named(name, np.int32), input_worth * weight_worth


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
