"""Convolution in float64, which ONNX Runtime lacks."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from math import prod
from operator import mul
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from npubench.models.graph import Array
from npubench.quant.core.window import Window

#: Like `map`, but perhaps on several threads.
Spread = Callable[[Callable[[Any], None], Iterable[Any]], Iterable[None]]
_Part = TypeVar("_Part")

# A band's windows stay in cache, but the product of a narrow one would mostly move weights.
_VALUES_IN_A_BAND = 1 << 18
_FEWEST_POSITIONS = 512


def parts(length: int, step: int) -> list[slice]:
    """Slices that divide `length` into steps."""
    return [slice(start, start + step) for start in range(0, length, step)]


def for_each(compute: Callable[[_Part], None], pieces: Sequence[_Part], spread: Spread) -> None:
    """Compute every piece, on several threads if there are several."""
    list((spread if len(pieces) > 1 else map)(np.errstate(all="ignore")(compute), pieces))


def windows(x: Array, window: Window, kernel: tuple[int, ...], outside: tuple[int, ...]) -> Array:
    """A view of shape (batch, channels, *kernel, *outside)."""
    if any(window.pads):
        inner = [slice(start, start + size) for start, size in zip(window.pads, x.shape[2:], strict=False)]
        sizes = (part.stop + end for part, end in zip(inner, window.pads[len(kernel) :], strict=True))
        padded = np.zeros((*x.shape[:2], *sizes), x.dtype)
        padded[:, :, *inner] = x
        x = padded
    steps = map(mul, x.strides[2:] * 2, window.dilations + window.strides)
    return as_strided(x, (*x.shape[:2], *kernel, *outside), (*x.strides[:2], *steps), writeable=False)


def convolve(
    taps: Array,
    weight: Array,
    bias: Array,
    activate: Callable[[Array], Array],
    dtype: DTypeLike,
    spread: Spread,
) -> Array:
    """A convolution with its bias and activation, band by band.

    `taps` is the view that `windows` gives.
    """
    batch, channels, depth = len(taps), weight.shape[1], weight[0].size
    groups, (height, *others) = taps.shape[1] // channels, taps.shape[weight.ndim :]
    matrix, offsets = weight.reshape(groups, -1, depth).astype(np.float64), bias.reshape(groups, -1, 1)
    result = np.empty((batch, *matrix.shape[:2], height, prod(others)), dtype)
    every_tap = (slice(None),) * (weight.ndim - 2)

    def band(piece: tuple[slice, slice]) -> None:
        some, rows = piece
        picked = taps[:, some.start * channels : some.stop * channels, *every_tap, rows]
        sums = matrix[some] @ picked.astype(np.float64, order="C").reshape(
            batch, len(matrix[some]), depth, -1
        )
        sums += offsets[some]
        result[:, some, :, rows] = activate(sums).reshape(*sums.shape[:3], -1, prod(others))

    in_a_row = batch * max(matrix.shape[1:]) * prod(others)
    rows = max(-(-_FEWEST_POSITIONS // prod(others)), _VALUES_IN_A_BAND // in_a_row)
    together = max(1, _VALUES_IN_A_BAND // (in_a_row * height))
    for_each(band, list(product(parts(groups, together), parts(height, rows))), spread)
    return result.reshape(batch, len(weight), height, *others)
