"""The objects that programs configure DVPP with."""

from dataclasses import dataclass

from npubench.backends.ascend.runtime.handles import Resource
from npubench.backends.ascend.runtime.streams import Context


@dataclass(eq=False)
class ChannelDesc(Resource):
    noun = "DVPP channel descriptor"
    #: Set while the channel exists.
    context: Context | None = None


@dataclass(eq=False)
class PicDesc(Resource):
    noun = "picture descriptor"
    data: int = 0
    size: int = 0
    format: int = 1
    width: int = 0
    height: int = 0
    width_stride: int = 0
    height_stride: int = 0
    ret_code: int = 0
    #: What JPEGD last wrote here, so that reusing the descriptor is not taken for a wrong guess.
    decoded_strides: tuple[int, int] | None = None


@dataclass(eq=False)
class BatchPicDesc(Resource):
    noun = "batch of picture descriptors"
    pictures: list[int]


@dataclass(eq=False)
class Roi(Resource):
    """All four edges are inside the region."""

    noun = "region"
    left: int
    right: int
    top: int
    bottom: int

    @property
    def width(self) -> int:
        return self.right - self.left + 1

    @property
    def height(self) -> int:
        return self.bottom - self.top + 1


@dataclass(eq=False)
class ResizeConfig(Resource):
    noun = "resize configuration"
    interpolation: int = 0


@dataclass(eq=False)
class JpegeConfig(Resource):
    noun = "JPEG encoder configuration"
    level: int = 100
