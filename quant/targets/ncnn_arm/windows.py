"""The geometry of a sliding window, over images that are held with their channels last."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from npubench.models.graph import Array
from npubench.quant.targets.ncnn.param import NcnnLayer

#: Down, then across.
Pair = tuple[int, int]
SAME_UPPER, SAME_LOWER = -233, -234


def pair(layer: NcnnLayer, key: int, default: int) -> Pair:
    """The height's setting is ten keys after the width's, and defaults to it."""
    across = layer.integer(key, default)
    return layer.integer(key + 10, across), across


def split_evenly(amount: int, mode: int) -> Pair:
    """Padding before and after. The odd one goes after for `SAME_UPPER`."""
    before = amount // 2 if mode == SAME_UPPER else amount - amount // 2
    return before, amount - before


@dataclass(frozen=True)
class Window:
    """A sliding window's size, dilation, stride and padding.

    `pads` has the padding before and after each axis, or `SAME_UPPER` or `SAME_LOWER` in its place.
    """

    size: Pair
    dilation: Pair
    stride: Pair
    pads: tuple[Pair, Pair]

    @classmethod
    def of_convolution(cls, layer: NcnnLayer) -> Self:
        top, left = pair(layer, 4, 0)
        pads = (top, layer.integer(16, top)), (left, layer.integer(15, left))
        if layer.type.endswith("1D"):
            size, dilation, stride = ((1, layer.integer(key, 1)) for key in (1, 2, 3))
            return cls(size, dilation, stride, ((0, 0), pads[1]))
        return cls(pair(layer, 1, 0), pair(layer, 2, 1), pair(layer, 3, 1), pads)

    @property
    def square(self) -> Pair:
        """The size and stride of a window that is alike both ways and not dilated, or zeros."""
        is_square = self.dilation == (1, 1) and len(set(self.size)) == len(set(self.stride)) == 1
        return (self.size[0], self.stride[0]) if is_square else (0, 0)

    def reach(self, axis: int) -> int:
        return self.dilation[axis] * (self.size[axis] - 1) + 1

    def padding(self, length: int, axis: int) -> Pair:
        if (mode := self.pads[axis][0]) not in (SAME_UPPER, SAME_LOWER):
            return self.pads[axis]
        return split_evenly(max(0, self.reach(axis) - 1 - (length - 1) % self.stride[axis]), mode)

    def pad(self, blob: Array, value: float = 0, channels: int | None = None) -> Array:
        """From (c, h, w) to (h, w, c) in one piece, with room for that many `channels`."""
        count, height, width = blob.shape
        (top, bottom), (left, right) = self.padding(height, 0), self.padding(width, 1)
        shape, x = (top + height + bottom, left + width + right, channels or count), blob.transpose(1, 2, 0)
        if shape == x.shape:
            return np.ascontiguousarray(x)
        padded = np.empty(shape, np.float32)
        padded[:top] = padded[top + height :] = padded[:, :left] = padded[:, left + width :] = value
        padded[..., count:] = 0
        padded[top : top + height, left : left + width, :count] = x
        return padded

    def places(self, padded: Array) -> Array:
        """Where each output's window starts in `padded.flat`, in the output's height and width."""
        down, across = (np.arange(0, padded.shape[i] - self.reach(i) + 1, self.stride[i]) for i in range(2))
        return np.asarray(np.add.outer(down * padded.shape[1], across) * padded.shape[2])

    def taps(self, padded: Array) -> Array:
        """How far each of a window's pixels is from its start, row by row."""
        down, across = (np.arange(0, self.reach(i), self.dilation[i]) for i in range(2))
        return np.ravel(np.add.outer(down * padded.shape[1], across) * padded.shape[2])
