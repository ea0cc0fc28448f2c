"""Convolution and ConvTranspose layers."""

from dataclasses import replace
from math import prod

import numpy as np

from npubench.models.graph import Array
from npubench.quant.core.values import Value
from npubench.quant.core.window import Window
from npubench.quant.targets.noe.kernels.convolve import RescaledFilter, convolve
from npubench.quant.targets.noe.rescale import Rescale
from npubench.quant.targets.noe.step import NoeLayerPlan


def convolution(step: NoeLayerPlan, x: Value) -> Value:
    """A convolution with its fused activation."""
    assert step.weights
    weight = step.weights.values
    window = Window.of(step.layer, weight.shape[2:], x.shape[2:], step.shape[2:])
    return convolve(
        step, x, RescaledFilter(weight, step.weights.bias, window, step.weights.scales.rescale), step.shape
    )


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
    phases = convolve(step, x, RescaledFilter(weight, bias, window, Rescale(multiplier, shift)), shape)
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
