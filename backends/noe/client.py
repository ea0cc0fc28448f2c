"""One model on `libnoe`, opened as a program on the board would open it."""

import os
from collections.abc import Sequence

import numpy as np

from npubench.backends.noe.constants import (
    NUMPY_TYPES,
    noe_create_job_cfg_t,
    noe_tensor_type_t,
    tensor_desc_t,
)
from npubench.backends.noe.libnoe import NPU
from npubench.models.graph import Array

_INPUT, _OUTPUT = noe_tensor_type_t


class Client:
    """A context, a graph and one job. Any status but success raises RuntimeError."""

    def __init__(self, model_path: str | os.PathLike[str], threads: int | None = None) -> None:
        self.npu = NPU(threads)
        self._check(self.npu.noe_init_context())
        status, self.graph_id = self.npu.noe_load_graph(model_path)
        if status:
            self.npu.noe_deinit_context()
        self._check(status)
        self.in_tensor_desc, self.out_tensor_desc = self._descriptors(_INPUT), self._descriptors(_OUTPUT)
        status, self.job_id = self.npu.noe_create_job(self.graph_id, noe_create_job_cfg_t())
        self._check(status)

    def load_inputs(self, buffers: Sequence[Array]) -> None:
        for index, buffer in enumerate(buffers):
            self._check(self.npu.noe_load_tensor(self.job_id, index, buffer.tobytes()))

    def infer(self) -> None:
        self._check(self.npu.noe_job_infer_sync(self.job_id, -1))

    def read_outputs(self) -> list[Array]:
        """Flat and read-only, in each buffer's own type."""
        buffers = []
        for descriptor in self.out_tensor_desc:
            status, data = self.npu.noe_get_tensor(self.job_id, _OUTPUT, descriptor.id)
            self._check(status)
            buffers.append(np.frombuffer(data, NUMPY_TYPES[descriptor.data_type]))
        return buffers

    def clean(self) -> None:
        self._check(self.npu.noe_clean_job(self.job_id))
        self._check(self.npu.noe_unload_graph(self.graph_id))
        self._check(self.npu.noe_deinit_context())

    def _descriptors(self, side: int) -> list[tensor_desc_t]:
        status, count = self.npu.noe_get_tensor_count(self.graph_id, side)
        self._check(status)
        return [self.npu.noe_get_tensor_descriptor(self.graph_id, side, index) for index in range(count)]

    def _check(self, status: int) -> None:
        if status:
            raise RuntimeError(self.npu.noe_get_error_message(status))
