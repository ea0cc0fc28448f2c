"""Static AIPP: the chip's preprocessing from image bytes to a model's input."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from npubench.models.graph import Array
from npubench.quant.core.float16 import to_fp16

InputFormat = Literal["YUV420SP_U8", "XRGB8888_U8", "RGB888_U8", "YUV400_U8"]

CHANNELS: dict[InputFormat, int] = {"YUV420SP_U8": 3, "XRGB8888_U8": 4, "RGB888_U8": 3, "YUV400_U8": 1}


@dataclass(frozen=True)
class Aipp:
    """One block of an AIPP file, fitted to an input. Sizes are (height, width).

    `crop` is (top, left, height, width) and `padding` is (top, bottom, left, right). `matrix` is None when
    colour conversion is off. `channels` is how many of the resulting channels the model takes.
    """

    input_format: InputFormat
    source: tuple[int, int]
    crop: tuple[int, int, int, int]
    padding: tuple[int, int, int, int]
    padding_value: float
    rbuv_swap: bool
    ax_swap: bool
    matrix: tuple[int, ...] | None
    input_bias: tuple[int, ...]
    output_bias: tuple[int, ...]
    mean: tuple[int, ...]
    minimum: tuple[float, ...]
    scale: tuple[float, ...]
    channels: int

    def dims(self, batch: int) -> tuple[int, ...]:
        return (batch, *self.source, CHANNELS[self.input_format])

    def stored_dims(self, batch: int) -> tuple[int, ...]:
        """Dimensions whose product is the size in bytes."""
        height, width = self.source
        return (batch, height * 3 // 2, width, 1) if self.input_format == "YUV420SP_U8" else self.dims(batch)

    def apply(self, stored: Array) -> Array:
        """From uint8 of `stored_dims` to NCHW float32, holding fp16 values."""
        top, left, height, width = self.crop
        planes = [plane[:, top : top + height, left : left + width] for plane in self._planes(stored)]
        if self.matrix is not None:
            planes[:3] = self._convert(planes[:3], self.matrix)
        above, below, before, after = self.padding
        shape = (len(stored), self.channels, above + height + below, before + width + after)
        result = np.full(shape, to_fp16(np.array([self.padding_value]))[0], np.float32)
        for channel in range(self.channels):
            normalised = self._tables[channel].take(planes[channel])
            result[:, channel, above : above + height, before : before + width] = normalised
        return result

    def _planes(self, stored: Array) -> list[Array]:
        if self.input_format == "YUV420SP_U8":
            height, width = self.source
            chroma = stored[:, height:].reshape(-1, height // 2, width // 2, 2)
            u, v = (chroma[..., index].repeat(2, axis=2).repeat(2, axis=1) for index in (0, 1))
            return [stored[:, :height, :, 0], *((v, u) if self.rbuv_swap else (u, v))]
        planes = list(np.moveaxis(stored, -1, 0))
        if self.ax_swap and len(planes) == 4:
            planes.append(planes.pop(0))
        if self.rbuv_swap and len(planes) >= 3:
            planes[0], planes[2] = planes[2], planes[0]
        return planes

    def _convert(self, planes: list[Array], matrix: tuple[int, ...]) -> list[Array]:
        centred = [x.astype(np.int32) - bias for x, bias in zip(planes, self.input_bias, strict=True)]
        rows = (matrix[0:3], matrix[3:6], matrix[6:9])
        return [
            np.clip(((a * centred[0] + b * centred[1] + c * centred[2]) >> 8) + bias, 0, 255)
            for (a, b, c), bias in zip(rows, self.output_bias, strict=True)
        ]

    @cached_property
    def _tables(self) -> Array:
        """Each channel's normalised value for every byte, with each step rounded to fp16."""
        mean, minimum, scale = (to_fp16(np.array(x))[:, None] for x in (self.mean, self.minimum, self.scale))
        centred = np.arange(256, dtype=np.float16) - mean - minimum
        return to_fp16(centred.astype(np.float32) * scale).astype(np.float32)
