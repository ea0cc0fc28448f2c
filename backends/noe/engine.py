"""The `NOE_Engine` module: float arrays in and out of a `.cix`."""

import os
import time
from collections.abc import Sequence
from math import inf

import numpy as np

from npubench.backends.noe import libnoe
from npubench.backends.noe.client import NoeClient
from npubench.backends.noe.constants import NUMPY_TYPES, tensor_desc_t
from npubench.models.graph import Array
from npubench.quant.core.params import QuantParams

__all__ = ["EngineInfer"]


class EngineInfer(NoeClient):
    """The vendor's helper class. The durations and rates are the simulator's, for the inference alone."""

    def __init__(self, model_path: str | os.PathLike[str]) -> None:
        super().__init__(libnoe, libnoe.NPU(), model_path)
        self.input_type = [NUMPY_TYPES[descriptor.data_type] for descriptor in self.in_tensor_desc]
        self.output_type = [NUMPY_TYPES[descriptor.data_type] for descriptor in self.out_tensor_desc]
        self._runs, self._latest, self._total, self._shortest = 0, 0.0, 0.0, inf

    def forward(self, inputs: Array | Sequence[Array]) -> list[Array]:
        """Quantize, run, and give each output as a flat float32 array."""
        arrays = [inputs] if isinstance(inputs, np.ndarray) else inputs
        if len(arrays) != len(self.in_tensor_desc):
            raise AssertionError(f"the model takes {len(self.in_tensor_desc)} inputs, not {len(arrays)}")
        buffers = list(map(_encode, self.in_tensor_desc, arrays))
        for descriptor, buffer in zip(self.in_tensor_desc, buffers, strict=True):
            if buffer.nbytes != descriptor.size:
                raise AssertionError(
                    f"input {descriptor.id} takes {descriptor.size} bytes, not {buffer.nbytes}"
                )
        self.load_inputs(buffers)
        start = time.perf_counter()
        self.infer()
        self._latest = time.perf_counter() - start
        self._runs += 1
        self._total += self._latest
        self._shortest = min(self._shortest, self._latest)
        return [
            _format(descriptor).dequantize(buffer)
            for descriptor, buffer in zip(self.out_tensor_desc, self.read_outputs(), strict=True)
        ]

    def get_cur_dur(self) -> float:
        return self._latest

    def get_cur_fps(self) -> float:
        return 1 / self._latest if self._runs else 0.0

    def get_ave_fps(self) -> float:
        return self._runs / self._total if self._runs else 0.0

    def get_max_fps(self) -> float:
        return 1 / self._shortest


def _format(descriptor: tensor_desc_t) -> QuantParams:
    dtype = np.dtype(NUMPY_TYPES[descriptor.data_type])
    return QuantParams.from_reciprocal(
        descriptor.scale, descriptor.zero_point, 8 * dtype.itemsize, dtype.kind == "i"
    )


def _encode(descriptor: tensor_desc_t, values: Array) -> Array:
    dtype = np.dtype(NUMPY_TYPES[descriptor.data_type])
    quantized = dtype.kind in "iu" and dtype.itemsize <= 2
    return _format(descriptor).quantize(values) if quantized else np.asarray(values).astype(dtype)
