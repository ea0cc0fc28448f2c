"""One net on ncnn's Python binding. It needs only numpy and the `ncnn` module that it is given."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from npubench.errors import BackendError

if TYPE_CHECKING:
    from npubench.backends.ncnn.binding import BlobPort
    from npubench.models.graph import Array, Tensors


def open_net(ncnn: ModuleType, param: bytes, flags: Mapping[str, bool], threads: int, gpu: int | None) -> Any:
    """A net with its layers chosen and its flags settled, but no weights. `gpu` is a Vulkan device."""
    net = ncnn.Net()
    net.opt.num_threads = threads
    for flag, value in flags.items():
        setattr(net.opt, f"use_{flag}", value)
    if gpu is not None:
        net.opt.use_vulkan_compute = True
        net.set_vulkan_device(gpu)
    check(net.load_param_mem(param), "read the .param")
    if gpu is not None and not net.opt.use_vulkan_compute:
        raise BackendError(f"ncnn could not open Vulkan device {gpu}, and would have used the CPU.")
    return net


class NcnnClient:
    """Loads the weights into a net from `open_net`, and runs it in the model's own names and shapes."""

    def __init__(
        self,
        ncnn: ModuleType,
        net: Any,
        weights: Path,
        inputs: Sequence[BlobPort],
        outputs: Sequence[BlobPort],
    ) -> None:
        self._ncnn, self._net, self._inputs, self._outputs = ncnn, net, inputs, outputs
        # A net that outlives ncnn's Vulkan instance crashes the process as it exits.
        self._release = weakref.finalize(self, net.clear)
        check(net.load_model(os.fsencode(weights)), "load the weights")

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        with self.start(feeds) as extractor:
            return self.finish(extractor)

    def start(self, feeds: Mapping[str, Array]) -> Any:
        """A new extractor with its inputs set. A used one would answer with its last result."""
        extractor = self._net.create_extractor()
        for port in self._inputs:
            mat = to_mat(self._ncnn, np.asarray(feeds[port.name], port.dtype), port.batch_axis)
            check(extractor.input(port.blob, mat), "set an input")
        return extractor

    def finish(self, extractor: Any) -> Tensors:
        """The outputs of an extractor from `start`."""
        return {
            port.name: extract(self._ncnn, extractor, port.blob, port.batch_axis).reshape(port.shape)
            for port in self._outputs
        }

    def close(self) -> None:
        self._release()


def extract(
    ncnn: ModuleType, extractor: Any, blob: str, batch_axis: int | None = None, batched: bool = False
) -> Array:
    """A copy of a blob, in ncnn's shape. With `batched`, a batch of one has its axis too."""
    mat = ncnn.Mat()
    if (code := extractor.extract(blob, mat)) or mat.empty():
        raise BackendError(f"ncnn could not compute the blob {blob} (code {code}).")
    if mat.n > 1:
        return np.array(mat.numpy(batch_index=batch_axis or 0), np.float32, order="C")
    return np.array(np.asarray(mat)[None] if batched else mat, np.float32, order="C")


def to_mat(ncnn: ModuleType, value: Array, batch_axis: int | None) -> Any:
    """An `ncnn.Mat` with its own copy of the values."""
    # ncnn.Mat ignores strides and types, and borrows memory that layers then overwrite.
    value = np.ascontiguousarray(value)
    if batch_axis is not None:
        if value.shape[batch_axis] > 1:
            return ncnn.Mat(value, batch_index=batch_axis)
        value = value.squeeze(batch_axis)
    return ncnn.Mat(value).clone()


def check(code: int, action: str) -> None:
    """Raise for a call's failure."""
    if code:
        raise BackendError(f"ncnn could not {action} (code {code}).")
