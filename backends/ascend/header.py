"""What an `.om` file says about its inputs and outputs."""

from dataclasses import dataclass
from math import prod

import numpy as np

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
