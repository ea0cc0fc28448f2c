"""What an `.om` file says about its inputs and outputs, and what their buffers hold."""

from dataclasses import dataclass
from math import prod

import numpy as np

from npubench.models.graph import Array
from npubench.quant.core.float16 import to_fp16
from npubench.quant.targets.ascend.aipp import Aipp
from npubench.quant.targets.ascend.soc import Overflow


@dataclass(frozen=True)
class Port:
    """An input or output in one gear. `shape` and `model_dtype` are the ONNX model's, and `dtype` is what
    the buffer holds. An axis whose length depends on the data is -1."""

    name: str
    shape: tuple[int, ...]
    model_dtype: str
    dtype: str
    aipp: Aipp | None = None

    @property
    def dims(self) -> tuple[int, ...]:
        return self.aipp.dims(self.shape[0]) if self.aipp else self.shape

    @property
    def stored_dims(self) -> tuple[int, ...]:
        return self.aipp.stored_dims(self.shape[0]) if self.aipp else self.shape

    @property
    def nbytes(self) -> int:
        return 0 if min(self.shape, default=0) < 0 else prod(self.stored_dims) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Gear:
    """The model at one size. `key` is (batch,), (height, width), or empty for a static model."""

    key: tuple[int, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


@dataclass(frozen=True)
class Header:
    """An `.om`'s chip, overflow mode and gears. The largest gear is last."""

    soc: str
    overflow: Overflow
    gears: tuple[Gear, ...]


def from_buffer(port: Port, stored: Array) -> Array:
    """What the graph reads from an input buffer, after any AIPP."""
    values = port.aipp.apply(stored) if port.aipp else stored
    return values.astype(port.model_dtype, copy=False)


def to_buffer(port: Port, values: Array, overflow: Overflow) -> Array:
    """Values in a buffer's type, rounded and limited as the chip does."""
    dtype = np.dtype(port.dtype)
    if values.dtype.kind == "f" and dtype == np.float16:
        return to_fp16(values, saturate=overflow == "saturate")
    if values.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        # The step down keeps the top of a 64-bit range from rounding up and out of it.
        top = np.nextafter(limits.max + 1.0, 0)
        values = np.clip(np.nan_to_num(values.astype(np.float64)), limits.min, top)
    return np.asarray(values, dtype, order="C")
