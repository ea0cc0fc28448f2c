"""Reading and writing ncnn's .bin format, which is each layer's arrays in turn with no index."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from npubench.models.graph import Array

_FP16_TAG = 0x01306B47
_FP32_TAGS = (0, 0x0002C056)


@dataclass(frozen=True)
class Weight:
    """One flat array as it is stored. Only a `tagged` one records its type, and so can be in fp16."""

    values: Array
    tagged: bool


class WeightReader:
    """The arrays of a float model's .bin, for a caller that knows their sizes. Raises `ValueError`."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def read(self, size: int, tagged: bool) -> Weight:
        tag = int(np.frombuffer(self._data, "<u4", 1, self._position)[0]) if tagged else 0
        if tag != _FP16_TAG and tag not in _FP32_TAGS:
            raise ValueError("some weights are neither float32 nor fp16")
        self._position += 4 * tagged
        values = np.frombuffer(self._data, "<f2" if tag == _FP16_TAG else "<f4", size, self._position)
        self._position += values.nbytes + -values.nbytes % 4
        return Weight(values, tagged)


def write_weights(weights: Iterable[Weight], padding: bytes = bytes(2)) -> bytes:
    """The bytes of a .bin. A float16 array stays so, with `padding` after an odd number of values."""
    parts = []
    for weight in weights:
        tag = _FP16_TAG if weight.values.dtype == np.float16 else 0
        parts += [tag.to_bytes(4, "little") * weight.tagged, weight.values.tobytes()]
        parts.append(padding[: -weight.values.nbytes % 4])
    return b"".join(parts)
