"""Running a model through pyACL's public calls. It needs only numpy and the `acl` module that it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from npubench.backends.ascend.constants import DATA_TYPES, GEAR_INPUT
from npubench.errors import BackendError

if TYPE_CHECKING:
    from npubench.models.graph import Array

_T = TypeVar("_T")
_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2
_HUGE_FIRST = 0
_DTYPES = {number: np.dtype(name) for name, number in DATA_TYPES.items()}
# For an output whose size depends on the data. Pages that are never written cost nothing.
_OPEN_OUTPUT_BYTES = 256 << 20


class AclCallError(BackendError):
    """A pyACL call returned a failure."""


class AclCalls:
    """Calls to an `acl` module that raise on a failure."""

    def __init__(self, acl: ModuleType) -> None:
        self.acl = acl

    def check(self, status: int) -> None:
        if status:
            raise AclCallError(self.acl.get_recent_err_msg())

    def checked(self, result: tuple[_T, int]) -> _T:
        self.check(result[1])
        return result[0]

    def upload(self, address: int, capacity: int, values: Array) -> None:
        source, held = self.acl.util.numpy_contiguous_to_ptr(values)
        self.check(self.acl.rt.memcpy(address, capacity, source, held.nbytes, _HOST_TO_DEVICE))

    def download(self, address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        values = np.empty(shape, dtype)
        target = self.acl.util.numpy_to_ptr(values)
        self.check(self.acl.rt.memcpy(target, values.nbytes, address, values.nbytes, _DEVICE_TO_HOST))
        return values


class AclDevice(AclCalls):
    """A context on one chip, with what must be released at the end. Make every call inside `active()`."""

    def __init__(self, acl: ModuleType, index: int = 0) -> None:
        super().__init__(acl)
        self._releases = ExitStack()
        self._context = 0
        with self.active():
            self.check(acl.init())
            self.on_close(acl.finalize)
            self._context = self.checked(acl.rt.create_context(index))
            self.on_close(acl.rt.destroy_context, self._context)

    @contextmanager
    def active(self) -> Iterator[None]:
        if self._context:
            self.check(self.acl.rt.set_context(self._context))
        yield

    def on_close(self, release: Callable[..., int], *arguments: Any) -> None:
        self._releases.callback(release, *arguments)

    def malloc(self, size: int) -> int:
        address: int = self.checked(self.acl.rt.malloc(max(size, 1), _HUGE_FIRST))
        self.on_close(self.acl.rt.free, address)
        return address

    def close(self) -> None:
        with self.active():
            self._releases.close()
        self._context = 0


@dataclass(frozen=True)
class DeviceBuffer:
    """An input or output with its device memory. `dims` has -1 where gears differ."""

    name: str
    dtype: np.dtype[Any]
    dims: tuple[int, ...]
    address: int
    size: int

    def shape_in(self, gear: Sequence[int]) -> tuple[int, ...]:
        """An input's shape in a gear: (batch,), (height, width) or ()."""
        lengths = iter(gear)
        return tuple(next(lengths) if length < 0 else length for length in self.dims)


class DeviceModel:
    """A loaded model with a buffer for each input and output."""

    def __init__(self, device: AclDevice, path: Path, output_sizes: Sequence[int] = ()) -> None:
        self.device, self._mdl = device, device.acl.mdl
        mdl = self._mdl
        self._id = device.checked(mdl.load_from_file(str(path)))
        device.on_close(mdl.unload, self._id)
        self._desc = mdl.create_desc()
        device.on_close(mdl.destroy_desc, self._desc)
        device.check(mdl.get_desc(self._desc, self._id))
        inputs, self.outputs = self._bind("input", ()), self._bind("output", output_sizes)
        self.inputs = [buffer for buffer in inputs if buffer.name != GEAR_INPUT]
        self._datasets = self._dataset(inputs), self._dataset(self.outputs)

    def gears(self) -> list[tuple[int, ...]]:
        """The sizes that the model was compiled for. The largest is last."""
        batches = self.device.checked(self._mdl.get_dynamic_batch(self._desc))["batch"]
        sizes = self.device.checked(self._mdl.get_dynamic_hw(self._desc, -1))["hw"]
        return sorted([*((batch,) for batch in batches), *map(tuple, sizes)], key=prod)

    def set_gear(self, gear: Sequence[int]) -> None:
        choose = self._mdl.set_dynamic_hw_size if len(gear) == 2 else self._mdl.set_dynamic_batch_size
        self.device.check(choose(self._id, self._datasets[0], len(self.inputs), *gear))

    def feed(self, inputs: Sequence[Array]) -> None:
        for buffer, values in zip(self.inputs, inputs, strict=True):
            self.device.upload(buffer.address, buffer.size, values)

    def execute(self) -> None:
        self.device.check(self._mdl.execute(self._id, *self._datasets))

    def results(self) -> list[Array]:
        device, dims = self.device, self._mdl.get_cur_output_dims
        return [
            device.download(buffer.address, device.checked(dims(self._desc, index))["dims"], buffer.dtype)
            for index, buffer in enumerate(self.outputs)
        ]

    def _bind(self, side: str, open_sizes: Sequence[int]) -> list[DeviceBuffer]:
        dims_of, type_of, size_of = (
            getattr(self._mdl, f"get_{side}_{fact}") for fact in ("dims", "data_type", "size_by_index")
        )
        buffers = []
        for index in range(getattr(self._mdl, f"get_num_{side}s")(self._desc)):
            dims, dtype = self.device.checked(dims_of(self._desc, index)), _DTYPES[type_of(self._desc, index)]
            size = size_of(self._desc, index)
            if side == "output" and not size:
                size = dict(enumerate(open_sizes)).get(index, _OPEN_OUTPUT_BYTES)
            buffers.append(
                DeviceBuffer(dims["name"], dtype, tuple(dims["dims"]), self.device.malloc(size), size)
            )
        return buffers

    def _dataset(self, buffers: Sequence[DeviceBuffer]) -> int:
        device = self.device
        dataset: int = self._mdl.create_dataset()
        for buffer in buffers:
            handle = device.acl.create_data_buffer(buffer.address, buffer.size)
            device.on_close(device.acl.destroy_data_buffer, handle)
            device.checked(self._mdl.add_dataset_buffer(dataset, handle))
        device.on_close(self._mdl.destroy_dataset, dataset)
        return dataset
