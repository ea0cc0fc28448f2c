"""Running a model through the public pyACL calls, as any program would."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from npubench.backends.ascend import acl
from npubench.backends.ascend.header import GEAR_INPUT
from npubench.backends.ascend.runtime.calls import private_runtime
from npubench.backends.ascend.runtime.datasets import DATA_TYPES
from npubench.backends.ascend.runtime.diagnostics import SILENT
from npubench.backends.ascend.runtime.state import Runtime
from npubench.errors import BackendError
from npubench.models.graph import Array

_T = TypeVar("_T")
_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2
_HUGE_FIRST = 0
_DTYPES = {number: np.dtype(name) for name, number in DATA_TYPES.items()}
# For an output whose size depends on the data. Pages that are never written cost nothing.
_OPEN_OUTPUT_BYTES = 256 << 20


class AclCallError(BackendError):
    """A pyACL call returned a failure."""


def check(status: int) -> None:
    if status:
        raise AclCallError(acl.get_recent_err_msg())


def checked(result: tuple[_T, int]) -> _T:
    check(result[1])
    return result[0]


class Device:
    """A context on a simulated chip of its own. Make every call inside `active()`."""

    def __init__(self, soc: str | None, threads: int | None = None, device: int = 0) -> None:
        self.runtime = Runtime(soc, threads=threads, log_level=SILENT)
        self._releases = ExitStack()
        self._context = 0
        with self.active():
            check(acl.init())
            self.on_close(acl.finalize)
            self._context = checked(acl.rt.create_context(device))
            self.on_close(acl.rt.destroy_context, self._context)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = private_runtime.set(self.runtime)
        try:
            if self._context:
                check(acl.rt.set_context(self._context))
            yield
        finally:
            private_runtime.reset(token)

    def on_close(self, release: Callable[..., int], *arguments: Any) -> None:
        self._releases.callback(release, *arguments)

    def malloc(self, size: int) -> int:
        address = checked(acl.rt.malloc(max(size, 1), _HUGE_FIRST))
        self.on_close(acl.rt.free, address)
        return address

    def close(self) -> None:
        with self.active():
            self._releases.close()
        self._context = 0


def upload(address: int, capacity: int, values: Array) -> None:
    source, held = acl.util.numpy_contiguous_to_ptr(values)
    check(acl.rt.memcpy(address, capacity, source, held.nbytes, _HOST_TO_DEVICE))


def download(address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    values = np.empty(shape, dtype)
    check(
        acl.rt.memcpy(acl.util.numpy_to_ptr(values), values.nbytes, address, values.nbytes, _DEVICE_TO_HOST)
    )
    return values


@dataclass(frozen=True)
class Binding:
    """An input or output with its device memory. `dims` has -1 where gears differ."""

    name: str
    dtype: np.dtype[Any]
    dims: tuple[int, ...]
    address: int
    size: int
    buffer: int

    def shape_in(self, gear: Sequence[int]) -> tuple[int, ...]:
        """An input's shape in a gear: (batch,), (height, width) or ()."""
        lengths = iter(gear)
        return tuple(next(lengths) if length < 0 else length for length in self.dims)


class DeviceModel:
    """A loaded model with a buffer for each input and output."""

    def __init__(self, device: Device, path: Path, output_sizes: Sequence[int] = ()) -> None:
        self._device = device
        self._id = checked(acl.mdl.load_from_file(str(path)))
        device.on_close(acl.mdl.unload, self._id)
        self._desc = desc = acl.mdl.create_desc()
        device.on_close(acl.mdl.destroy_desc, desc)
        check(acl.mdl.get_desc(desc, self._id))
        inputs = [
            self._bind(
                checked(acl.mdl.get_input_dims(desc, index)),
                acl.mdl.get_input_data_type(desc, index),
                acl.mdl.get_input_size_by_index(desc, index),
            )
            for index in range(acl.mdl.get_num_inputs(desc))
        ]
        open_sizes = dict(enumerate(output_sizes))
        self.outputs = [
            self._bind(
                checked(acl.mdl.get_output_dims(desc, index)),
                acl.mdl.get_output_data_type(desc, index),
                acl.mdl.get_output_size_by_index(desc, index) or open_sizes.get(index, _OPEN_OUTPUT_BYTES),
            )
            for index in range(acl.mdl.get_num_outputs(desc))
        ]
        self.inputs = [binding for binding in inputs if binding.name != GEAR_INPUT]
        self._datasets = self._dataset(inputs), self._dataset(self.outputs)

    def gears(self) -> list[tuple[int, ...]]:
        """The largest is last."""
        batches = checked(acl.mdl.get_dynamic_batch(self._desc))["batch"]
        sizes = checked(acl.mdl.get_dynamic_hw(self._desc, -1))["hw"]
        return sorted([*((batch,) for batch in batches), *map(tuple, sizes)], key=prod)

    def set_gear(self, gear: Sequence[int]) -> None:
        choose: Callable[..., int] = (
            acl.mdl.set_dynamic_hw_size if len(gear) == 2 else acl.mdl.set_dynamic_batch_size
        )
        check(choose(self._id, self._datasets[0], len(self.inputs), *gear))

    def execute(self) -> None:
        check(acl.mdl.execute(self._id, *self._datasets))

    def results(self) -> list[Array]:
        shapes = (
            checked(acl.mdl.get_cur_output_dims(self._desc, i))["dims"] for i in range(len(self.outputs))
        )
        return [download(x.address, shape, x.dtype) for x, shape in zip(self.outputs, shapes, strict=True)]

    def _bind(self, dims: dict[str, Any], data_type: int, size: int) -> Binding:
        address = self._device.malloc(size)
        buffer = acl.create_data_buffer(address, size)
        self._device.on_close(acl.destroy_data_buffer, buffer)
        return Binding(dims["name"], _DTYPES[data_type], tuple(dims["dims"]), address, size, buffer)

    def _dataset(self, bindings: Sequence[Binding]) -> int:
        dataset = acl.mdl.create_dataset()
        self._device.on_close(acl.mdl.destroy_dataset, dataset)
        for binding in bindings:
            checked(acl.mdl.add_dataset_buffer(dataset, binding.buffer))
        return dataset
