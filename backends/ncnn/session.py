"""Running a converted model through ncnn's Python binding."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from npubench.backends.base import Session
from npubench.backends.ncnn.binding import PARAM, WEIGHTS, Binding, read_layers
from npubench.backends.ncnn.options import FLOAT32, NcnnOptions
from npubench.errors import BackendError
from npubench.models.graph import Array, Tensors
from npubench.quant.targets.ncnn.param import NcnnLayer


@dataclass(frozen=True)
class Engine:
    """Where and how a net computes. `gpu` is a Vulkan device's index."""

    options: NcnnOptions
    threads: int
    gpu: int | None = None

    @classmethod
    def exact(cls, threads: int) -> "Engine":
        """The CPU in float32, without Winograd's rounding."""
        return cls(NcnnOptions(**FLOAT32, winograd=False), threads)

    def plan(self, folder: Path) -> Any:
        """The folder's net, with its layers chosen and its flags settled, but no weights."""
        return self.plan_text((folder / PARAM).read_bytes())

    def plan_text(self, param: bytes) -> Any:
        net = ncnn.Net()
        net.opt.num_threads = self.threads
        for flag, value in self.options.net_flags().items():
            setattr(net.opt, f"use_{flag}", value)
        if self.gpu is not None:
            net.opt.use_vulkan_compute = True
            net.set_vulkan_device(self.gpu)
        check(net.load_param_mem(param), "read the .param")
        if self.gpu is not None and not net.opt.use_vulkan_compute:
            raise BackendError(f"ncnn could not open Vulkan device {self.gpu}, and would have used the CPU.")
        return net


class NcnnSession(Session):
    def __init__(self, folder: Path, binding: Binding, engine: Engine) -> None:
        self._net = engine.plan(folder)
        # A net that outlives ncnn's Vulkan instance crashes the process as it exits.
        self._release = weakref.finalize(self, self._net.clear)
        self._inputs, self._outputs = binding.inputs, binding.outputs
        check(self._net.load_model(os.fsencode(folder / WEIGHTS)), "load the weights")

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        with self.start(feeds) as extractor:
            return self.finish(extractor)

    def start(self, feeds: Mapping[str, Array]) -> Any:
        """A new extractor with its inputs set. A used one would answer with its last result."""
        extractor = self._net.create_extractor()
        for port in self._inputs:
            mat = to_mat(np.asarray(feeds[port.name], port.dtype), port.batch_axis)
            check(extractor.input(port.blob, mat), "set an input")
        return extractor

    def finish(self, extractor: Any) -> Tensors:
        return {
            port.name: extract(extractor, port.blob, port.batch_axis).reshape(port.shape)
            for port in self._outputs
        }

    def close(self) -> None:
        self._release()


def measure_shapes(folder: Path, binding: Binding) -> dict[str, tuple[int, ...]]:
    """Each blob's shape, with its batch first. A .param holds none, so this runs the net."""
    # Ones are valid as indices, divisors and masks.
    feeds = {port.name: np.ones(port.shape, port.dtype) for port in binding.inputs}
    with closing(NcnnSession(folder, binding, Engine.exact(1))) as session, session.start(feeds) as extractor:
        return blob_shapes(extractor, read_layers(folder))


def blob_shapes(extractor: Any, layers: Sequence[NcnnLayer]) -> dict[str, tuple[int, ...]]:
    """The shapes that a net's blobs take. `extractor` has its inputs set.

    Each blob is looked at before its reader runs, so ncnn may free it as usual.
    """
    shapes = {}
    for blob in (top for layer in layers for top in layer.tops):
        mat = ncnn.Mat()
        if not extractor.extract(blob, mat) and not mat.empty():
            axes = {1: (), 2: (mat.h,), 3: (mat.c, mat.h), 4: (mat.c, mat.d, mat.h)}[mat.dims]
            shapes[blob] = (mat.n, *axes, mat.w)
    return shapes


def missing_types(layers: list[NcnnLayer]) -> list[str]:
    """The layer types that this build of ncnn lacks."""
    return [kind for kind in dict.fromkeys(layer.type for layer in layers) if ncnn.create_layer(kind) is None]


def extract(extractor: Any, blob: str, batch_axis: int | None = None, batched: bool = False) -> Array:
    """A copy of a blob, in ncnn's shape. With `batched`, a batch of one has its axis too."""
    mat = ncnn.Mat()
    if (code := extractor.extract(blob, mat)) or mat.empty():
        raise BackendError(f"ncnn could not compute the blob {blob} (code {code}).")
    if mat.n > 1:
        return np.array(mat.numpy(batch_index=batch_axis or 0), np.float32, order="C")
    return np.array(np.asarray(mat)[None] if batched else mat, np.float32, order="C")


def to_mat(value: Array, batch_axis: int | None) -> Any:
    # ncnn.Mat ignores strides and types, and borrows memory that layers then overwrite.
    value = np.ascontiguousarray(value)
    if batch_axis is not None:
        if value.shape[batch_axis] > 1:
            return ncnn.Mat(value, batch_index=batch_axis)
        value = value.squeeze(batch_axis)
    return ncnn.Mat(value).clone()


def check(code: int, action: str) -> None:
    if code:
        raise BackendError(f"ncnn could not {action} (code {code}).")
