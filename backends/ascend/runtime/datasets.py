"""The buffers that a model reads and writes."""

from dataclasses import dataclass, field

from npubench.backends.ascend.runtime.handles import Resource


@dataclass(eq=False)
class DataBuffer(Resource):
    noun = "data buffer"
    address: int
    size: int


@dataclass(eq=False)
class AclDataset(Resource):
    """`gear` is the key that a `set_dynamic_...` call chose."""

    noun = "dataset"
    buffers: list[int] = field(default_factory=list)
    gear: tuple[int, ...] | None = None
