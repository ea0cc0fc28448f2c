"""The usual mistakes in the code that feeds a board, as changes to an input."""

from collections.abc import Callable, Iterator

import numpy as np

from npubench.models.graph import Array, TensorSpec
from npubench.quant.analysis.target import Diagnosis
from npubench.quant.comparison.mistakes import Quantization
from npubench.quant.metrics.outputs import channel_axis

Mistake = tuple[Diagnosis, Callable[[Array], Array]]


def input_mistakes(spec: TensorSpec, quantization: Quantization | None) -> Iterator[Mistake]:
    if spec.is_float:
        yield from _of_pictures(spec) if len(spec.shape) == 4 else ()
        yield from _of_scale(spec.name, quantization)


def _of_pictures(spec: TensorSpec) -> Iterator[Mistake]:
    axis = channel_axis(spec.shape)
    if axis is not None and spec.shape[axis] == 3:
        message = f"The board was fed {spec.name} with its channels reversed, as BGR is to RGB."
        fix = "Swap them. OpenCV reads pictures as BGR."
        yield Diagnosis("input-swapped-channels", message, fix), lambda x: np.flip(x, axis)
    given, wanted, order = ("NCHW", "NHWC", (0, 3, 1, 2)) if axis == 3 else ("NHWC", "NCHW", (0, 2, 3, 1))
    message = f"The board was fed {spec.name} as {given}, but the model takes {wanted}."
    fix = "Transpose it, and make it contiguous before copying its bytes."
    yield Diagnosis("input-swapped-layout", message, fix), lambda x: x.transpose(order).reshape(x.shape)


def _of_scale(name: str, quantization: Quantization | None) -> Iterator[Mistake]:
    fix = "Preprocess on the board as for --input."
    yield (
        Diagnosis("input-missed-scale", f"The board was fed {name} 255 times too large.", fix),
        lambda x: x * 255,
    )
    yield (
        Diagnosis("input-missed-scale", f"The board was fed {name} 255 times too small.", fix),
        lambda x: x / 255,
    )
    if quantization is None:
        return
    scale, zero = quantization.scale, quantization.zero
    fix = f"Feed round(x * scale - zero_point); the simulator's are {scale:.6g} and {zero}."
    message = f"The board was fed {name} cast to integers, not quantized."
    yield Diagnosis("input-missed-scale", message, fix), lambda x: (np.trunc(x) + zero) / scale
    if zero:
        message = f"The board was fed {name} without its zero point."
        yield Diagnosis("input-missed-zero-point", message, fix), lambda x: x + zero / scale
        message = f"The board was fed {name} with its zero point added, where NOE subtracts it."
        yield Diagnosis("input-missed-zero-point", message, fix), lambda x: x + 2 * zero / scale
