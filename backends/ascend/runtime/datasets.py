"""The buffers that a model reads and writes."""

from dataclasses import dataclass, field

from npubench.backends.ascend.runtime.handles import Resource

#: pyACL's number for each numpy type.
DATA_TYPES = {
    "float32": 0,
    "float16": 1,
    "int8": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 6,
    "uint16": 7,
    "uint32": 8,
    "int64": 9,
    "uint64": 10,
    "float64": 11,
    "bool": 12,
}


@dataclass(eq=False)
class DataBuffer(Resource):
    noun = "data buffer"
    address: int
    size: int


@dataclass(eq=False)
class Dataset(Resource):
    """`gear` is the key that a `set_dynamic_...` call chose."""

    noun = "dataset"
    buffers: list[int] = field(default_factory=list)
    gear: tuple[int, ...] | None = None
