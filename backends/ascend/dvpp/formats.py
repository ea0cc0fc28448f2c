"""Pixel formats, and where each one's channels lie in a strided buffer."""

from dataclasses import dataclass
from typing import Literal

from npubench.models.graph import Array

YUV400, NV12, NV21, RGB888, BGR888 = 0, 1, 2, 12, 13


@dataclass(frozen=True)
class PixelFormat:
    """A pixel format's layout in memory.

    `order` spells a semi-planar format's chroma pair, or a packed format's repeating group. `step` is how
    many pixels down and across share one chroma sample.
    """

    name: str
    layout: Literal["grey", "semi-planar", "packed"]
    order: str
    step: tuple[int, int] = (1, 1)

    @property
    def is_rgb(self) -> bool:
        return "R" in self.order

    @property
    def pixel_bytes(self) -> int:
        """What one pixel adds to the width stride."""
        return len(self.order) // self.step[1] if self.layout == "packed" else 1

    def buffer_bytes(self, width_stride: int, height_stride: int) -> int:
        area = width_stride * height_stride
        return area + 2 * area // (self.step[0] * self.step[1]) if self.layout == "semi-planar" else area

    def planes(self, data: Array, width_stride: int, height_stride: int) -> list[Array]:
        """Views of Y, U and V, or of R, G and B, padding included."""
        area = width_stride * height_stride
        rows = data[:area].reshape(height_stride, width_stride)
        if self.layout == "grey":
            return [rows]
        if self.layout == "packed":
            group = len(self.order)
            channels = "RGB" if self.is_rgb else "YUV"
            return [rows[:, self.order.index(x) :: group // self.order.count(x)] for x in channels]
        chroma = data[area : self.buffer_bytes(width_stride, height_stride)]
        chroma = chroma.reshape(height_stride // self.step[0], -1)
        return [rows, *(chroma[:, self.order.index(x) :: 2] for x in "UV")]


FORMATS = {
    YUV400: PixelFormat("YUV400", "grey", ""),
    NV12: PixelFormat("NV12", "semi-planar", "UV", (2, 2)),
    NV21: PixelFormat("NV21", "semi-planar", "VU", (2, 2)),
    3: PixelFormat("YUV422SP", "semi-planar", "UV", (1, 2)),
    4: PixelFormat("YVU422SP", "semi-planar", "VU", (1, 2)),
    5: PixelFormat("YUV444SP", "semi-planar", "UV"),
    6: PixelFormat("YVU444SP", "semi-planar", "VU"),
    **{7 + i: PixelFormat(x, "packed", x, (1, 2)) for i, x in enumerate(("YUYV", "UYVY", "YVYU", "VYUY"))},
    11: PixelFormat("YUV444", "packed", "YUV"),
    RGB888: PixelFormat("RGB888", "packed", "RGB"),
    BGR888: PixelFormat("BGR888", "packed", "BGR"),
    **{14 + i: PixelFormat(x, "packed", x) for i, x in enumerate(("ARGB", "ABGR", "RGBA", "BGRA"))},
}


def align_up(value: int, multiple: int) -> int:
    """The least multiple that is not below `value`."""
    return -(-value // multiple) * multiple
