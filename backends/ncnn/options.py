"""The settings of the ncnn backends."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, field_validator

from npubench.backends.base import Options
from npubench.backends.repeats import merged_list
from npubench.errors import InputError
from npubench.quant.cost.ncnn.device import DEFAULT_BOARD, board_cpu, board_files

HALF_PRECISION_FLAGS = ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage")
#: The settings under which nothing is rounded to fp16.
FLOAT32: dict[str, Any] = dict.fromkeys(["fp16_weights", *HALF_PRECISION_FLAGS[:3]], False)

_MASK = re.compile(r"\s*([^\s=]+)\s*=\s*(\d{1,3})\s*")


class NcnnOptions(Options):
    """The settings that every ncnn backend has. The defaults are pnnx's and ncnn's own."""

    fp16_weights: bool = True
    fp16_packed: bool = True
    fp16_storage: bool = True
    fp16_arithmetic: bool = True
    bf16_packed: bool = False
    bf16_storage: bool = False
    winograd: bool = True
    #: The user's own conversion, with its .bin beside it.
    param: Path | None = None

    def files(self) -> list[Path]:
        return [self.param, self.param.with_suffix(".bin")] if self.param else []

    def net_flags(self) -> dict[str, bool]:
        """Each is `use_NAME` in `ncnn::Option`."""
        flags = self.model_dump(include=set(HALF_PRECISION_FLAGS))
        return flags | {"winograd_convolution": self.winograd}


class BoardOptions(NcnnOptions):
    """The settings of a row that carries a board's time."""

    #: A board's name, or a file from `bench refit`.
    board: str = DEFAULT_BOARD
    #: None is ncnn's default on that board.
    board_threads: Annotated[int, Field(gt=0, le=1024)] | None = None

    @field_validator("board", mode="before")
    @classmethod
    def _check_board(cls, board: object) -> str:
        try:
            board_cpu(str(board))
        except InputError as error:
            raise ValueError(str(error)) from None
        return str(board)

    def files(self) -> list[Path]:
        return [*super().files(), *board_files(self.board)]


class NcnnGpuOptions(BoardOptions):
    """The settings of `ncnn-gpu`."""

    #: The Vulkan device's index. ncnn prefers a discrete GPU, then an integrated one.
    device: NonNegativeInt | None = None


class NcnnArmOptions(BoardOptions):
    """The settings of `ncnn-arm`."""

    #: `LAYER=BITS,...`: what to add to those layers' `31=` in the .param.
    masks: Annotated[str, merged_list(",", "=")] = ""

    @field_validator("masks")
    @classmethod
    def _check_masks(cls, masks: str) -> str:
        parse_masks(masks)
        return masks


def parse_masks(text: str) -> dict[str, int]:
    """Each pattern of layer names with its bits."""
    masks: dict[str, int] = {}
    for item in filter(str.strip, text.split(",")):
        if not (match := _MASK.fullmatch(item)) or int(match[2]) > 255:
            raise ValueError(f"{item.strip()!r} is not LAYER=BITS, with bits from 0 to 255, as in conv_3=1")
        masks[match[1]] = masks.get(match[1], 0) | int(match[2])
    return masks


def format_masks(masks: Mapping[str, int]) -> str:
    """The inverse of `parse_masks`."""
    return ",".join(f"{layer}={bits}" for layer, bits in masks.items())
