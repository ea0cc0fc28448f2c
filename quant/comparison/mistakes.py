"""Recognising the usual mistakes in the code that feeds a board and reads its outputs.

Each is undone in turn, and is believed only if that brings the board much closer to what it should give.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from math import inf, isclose, isfinite

import numpy as np

from npubench.models.graph import Array, TensorSpec
from npubench.quant.analysis.target import Diagnosis
from npubench.quant.comparison.quantization import Quantization
from npubench.quant.metrics.outputs import channel_axis

#: How many times less error each supposed mistake must leave.
CONVINCING = 4.0
_EXACT = 1e-12
_FEWEST_VALUES_FOR_A_LINE = 8
_MOST_AXES_PERMUTED = 4
_MOST_CHANNELS_MATCHED = 64
Mistake = tuple[Diagnosis, Callable[[Array], Array]]


@dataclass(frozen=True)
class Explanation:
    """A way to read a board's output.

    `ratio` is the error's energy over the signal's once the `mistakes` are undone.
    """

    mistakes: tuple[Diagnosis, ...]
    ratio: float

    @property
    def doubt(self) -> float:
        return max(self.ratio, _EXACT) * CONVINCING ** len(self.mistakes)


def real_values(stored: Array, quantization: Quantization | None) -> Array:
    """A buffer's values, dequantized if it holds integers of a known format."""
    return quantization.decode(stored) if quantization and stored.dtype.kind in "iu" else stored


@np.errstate(all="ignore")
def error_ratio(expected: Array, found: Array) -> float:
    """The error's energy over the signal's."""
    error = np.subtract(found, expected, dtype=np.float64)
    noise, signal = float(np.square(error).sum()), float(np.square(expected, dtype=np.float64).sum())
    return 0.0 if noise == 0 else noise / signal if signal and isfinite(noise + signal) else inf


def explain_output(
    name: str, board: Mapping[str, Array], expected: Array, quantization: Quantization | None
) -> Explanation:
    """The likeliest mistakes in reading one output.

    `board` has each output as stored, one row a sample. `expected` has the samples on a new axis.
    """
    return min(
        (
            explanation
            for found, read in _readings(name, board, expected.size, quantization)
            for arranged, moved in _layouts(found, expected.shape)
            for ordered, swapped in _orders(arranged, expected)
            for explanation in _scalings(ordered, expected, quantization, (*read, *moved, *swapped))
        ),
        key=lambda explanation: explanation.doubt,
    )


_Tries = Iterator[tuple[Array, tuple[Diagnosis, ...]]]


def swapped_outputs(other: str) -> Diagnosis:
    """The mistake of reading one output from another's place."""
    return Diagnosis(
        "swapped-outputs",
        f"Its values were saved as those of {other}.",
        "Find each output by its name or size: a compiler may order them unlike the ONNX file.",
    )


def _readings(name: str, board: Mapping[str, Array], size: int, quantization: Quantization | None) -> _Tries:
    for source, stored in board.items():
        if stored.size != size:
            continue
        swapped = () if source == name else (swapped_outputs(source),)
        yield real_values(stored, quantization), swapped
        if quantization and stored.dtype.kind in "iu" and stored.dtype != quantization.dtype:
            cause = Diagnosis(
                "wrong-sign",
                f"It was read as {stored.dtype}, but the buffer holds {quantization.dtype}.",
                "Take the type from the tensor's descriptor.",
            )
            yield quantization.decode(stored.astype(quantization.dtype)), (*swapped, cause)


def _layouts(found: Array, shape: tuple[int, ...]) -> _Tries:
    yield found.reshape(shape), ()
    axes = [axis for axis in range(1, len(shape)) if shape[axis] > 1]
    for order in list(permutations(axes) if len(axes) <= _MOST_AXES_PERMUTED else ())[1:]:
        moved = dict(zip(axes, order, strict=True))
        whole = [moved.get(axis, axis) for axis in range(len(shape))]
        stored_shape = [shape[axis] for axis in whole]
        usual = " (NHWC)" if whole == [0, 1, 3, 4, 2] else " (NCHW)" if whole == [0, 1, 4, 2, 3] else ""
        cause = Diagnosis(
            "swapped-layout",
            f"Its values are laid out as {stored_shape[1:]}{usual}, not as the model's {list(shape[1:])}.",
            f"Reshape to that, then transpose by {[int(axis) - 1 for axis in np.argsort(whole)[1:]]}.",
        )
        yield found.reshape(stored_shape).transpose(np.argsort(whole)), (cause,)


def _orders(found: Array, expected: Array) -> _Tries:
    yield found, ()
    axis = channel_axis(expected.shape[1:])
    if axis is not None and (order := _matching(found, expected, axis + 1)):
        bgr = ", as BGR is to RGB" if order == [2, 1, 0] else ""
        cause = Diagnosis(
            "swapped-channels",
            f"Its channels on axis {axis} are in another order{bgr}.",
            f"Take them in the order {order}.",
        )
        yield found.take(order, axis + 1), (cause,)
    if order := _matching(found, expected, 0):
        if late := order[:-1] == list(range(1, len(order))):
            message = "Each result belongs to the sample before."
            fix = "Wait for the inference to end before reading its output."
        else:
            message = "The results are in another order than the samples."
            fix = "Name the files so that both sort alike, with 2 before 10."
        # The last sample's result has not come yet.
        ordered = np.concatenate([found[1:], expected[-1:]]) if late and len(order) > 2 else found[order]
        yield ordered, (Diagnosis("sample-order", message, fix),)


@np.errstate(all="ignore")
def _matching(found: Array, expected: Array, axis: int) -> list[int]:
    """For each slice of `expected` along `axis`, the slice of `found` most like it. Empty if none moves."""
    from scipy.optimize import linear_sum_assignment

    count = expected.shape[axis]
    if not 1 < count <= _MOST_CHANNELS_MATCHED or expected.size < 2 * count * np.log2(count):
        return []
    wanted, given = (np.moveaxis(x, axis, 0).reshape(count, -1).astype(np.float64) for x in (expected, found))
    # The best assignment by this product does not depend on a scale or an offset of `found`.
    likeness = np.nan_to_num((wanted - wanted.mean(axis=0)) @ given.T, posinf=0, neginf=0)
    order: list[int] = linear_sum_assignment(likeness, maximize=True)[1].tolist()
    return order if order != sorted(order) else []


@np.errstate(all="ignore")
def _scalings(
    found: Array, expected: Array, quantization: Quantization | None, before: Sequence[Diagnosis]
) -> list[Explanation]:
    tries = [Explanation(tuple(before), error_ratio(expected, found))]
    if expected.size >= _FEWEST_VALUES_FOR_A_LINE:
        centred = expected - expected.mean(dtype=np.float64)
        gain = float((centred * found).sum() / np.square(centred).sum())
        offset = float(found.mean(dtype=np.float64) - gain * expected.mean(dtype=np.float64))
        if gain and isfinite(gain + offset):
            cause = _scaling_mistake(gain, offset, float(centred.std()), quantization)
            tries.append(Explanation((*before, cause), error_ratio(expected, (found - offset) / gain)))
    return tries


def _scaling_mistake(
    gain: float, offset: float, spread: float, quantization: Quantization | None
) -> Diagnosis:
    """The board gave `gain` times the right value, plus `offset`."""
    usual = "missed-zero-point" if isclose(gain, 1, rel_tol=0.02) else "missed-scale"
    measured = f"It is {gain:.4g} x the right value {'-' if offset < 0 else '+'} {abs(offset):.4g}."
    if quantization is None:
        fix = "Look for a scale or an offset that your code leaves out, or applies twice."
        return Diagnosis(usual, measured, fix)
    scale, zero = quantization.scale, quantization.zero
    fix = f"Use (q + zero_point) / scale, here with {zero} and {scale:.6g}."
    for code, message, expected_gain, steps in (
        ("missed-zero-point", "The zero point was left out.", 1, -zero),
        ("missed-zero-point", "The zero point was subtracted, where NOE adds it.", 1, -2 * zero),
        ("missed-scale", "These are the buffer's integers, not yet dequantized.", scale, -zero),
        ("missed-scale", "The zero point was added, but the scale left out.", scale, 0),
        ("missed-scale", "It was multiplied by the scale, where NOE divides.", scale**2, 0),
        ("missed-scale", "It was dequantized as (q - zero_point) * scale.", scale**2, -2 * zero),
    ):
        near = abs(offset / gain - steps / scale) <= max(0.5 / scale, 0.05 * spread)
        if near and isclose(gain, expected_gain, rel_tol=0.05) and (steps or expected_gain != 1):
            return Diagnosis(code, message, fix)
    fix += " If these are raw buffers and the board's differ, give them with --quantization."
    return Diagnosis(usual, measured, fix)


def explain_non_finite(count: int, values: int, in_float: bool, in_simulator: bool) -> Diagnosis:
    """Why a board's output holds NaN or infinity.

    `count` of the board's `values` are not finite. The flags tell which other runs have such values.
    """
    share = f"All {values:,}" if count == values else f"{count:,} of {values:,}"
    found = f"{share} values are NaN or infinite"
    if in_float:
        return Diagnosis(
            "non-finite-in-float",
            f"{found}, and the float model gives such values too.",
            "Look in the model or its input data, not on the board.",
        )
    if in_simulator:
        return Diagnosis(
            "fp16-overflow",
            f"{found}, and the simulator gives such values too: a layer overflows float16.",
            "Run `bench analyze` on this backend to find the layer, and keep it in float32.",
        )
    return Diagnosis(
        "non-finite-on-board",
        f"{found}, but none of the simulator's. The likely causes are a layer that overflows float16, a "
        "buffer read with the wrong type, and a buffer that was never written.",
        "Take the type from the tensor's descriptor. Check each call's status, and wait for the inference "
        "to end before reading. Then look for overflow with `bench analyze --backend ascend`.",
    )


def input_mistakes(spec: TensorSpec, quantization: Quantization | None) -> Iterator[Mistake]:
    """The usual mistakes in feeding a board, each as a change to one input."""
    if spec.is_float:
        yield from _of_images(spec) if len(spec.shape) == 4 else ()
        yield from _of_scale(spec.name, quantization)


def _of_images(spec: TensorSpec) -> Iterator[Mistake]:
    axis = channel_axis(spec.shape)
    if axis is not None and spec.shape[axis] == 3:
        message = f"The board was fed {spec.name} with its channels reversed, as BGR is to RGB."
        fix = "Swap them. OpenCV reads images as BGR."
        yield Diagnosis("input-swapped-channels", message, fix), lambda x: np.flip(x, axis)
    given, wanted, order = ("NCHW", "NHWC", (0, 3, 1, 2)) if axis == 3 else ("NHWC", "NCHW", (0, 2, 3, 1))
    message = f"The board was fed {spec.name} as {given}, but the model takes {wanted}."
    fix = "Transpose it, and make it contiguous before copying its bytes."
    yield Diagnosis("input-swapped-layout", message, fix), lambda x: x.transpose(order).reshape(x.shape)


def _of_scale(name: str, quantization: Quantization | None) -> Iterator[Mistake]:
    fix = "Preprocess on the board as for --input."
    message = f"The board was fed {name} 255 times too large."
    yield Diagnosis("input-missed-scale", message, fix), lambda x: x * 255
    message = f"The board was fed {name} 255 times too small."
    yield Diagnosis("input-missed-scale", message, fix), lambda x: x / 255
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
