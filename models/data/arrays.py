"""Arrays in npy, npz and bin files, read a piece at a time and never unpickled."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from npubench.errors import InputError
from npubench.models import limits
from npubench.models.graph import Array
from npubench.models.inputs import Shape

_DAMAGE = (ValueError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class StoredArray:
    """An array on disk, which is read piece by piece.

    The values start at `offset` in the file at `path`, or in its zip `member`.
    """

    path: Path
    shape: Shape
    dtype: np.dtype[Any]
    member: str | None = None
    offset: int = 0
    fortran_order: bool = False

    def __str__(self) -> str:
        return f"{self.member.removesuffix('.npy')!r} in {self.path}" if self.member else str(self.path)

    def pieces(self, count: int) -> Iterator[Array]:
        """The values in C order, as `count` flat arrays of one size."""
        with _reading(self.path), ExitStack() as stack:
            if self.member:
                file = stack.enter_context(stack.enter_context(zipfile.ZipFile(self.path)).open(self.member))
            else:
                file = stack.enter_context(self.path.open("rb"))
            file.read(self.offset)
            if self.fortran_order:
                yield from _split(self._read(file, prod(self.shape)).reshape(self.shape, order="F"), count)
            else:
                for _ in range(count):
                    yield self._read(file, prod(self.shape) // count)

    def _read(self, file: Any, size: int) -> Array:
        values = np.empty(size, self.dtype)
        if file.readinto(values.view(np.uint8)) < values.nbytes:
            raise EOFError("it ends too early")
        return values


@dataclass(frozen=True)
class MemoryArray:
    """An array in memory, with the interface of a stored one."""

    values: Array = field(repr=False)

    def __str__(self) -> str:
        return "the array given"

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def pieces(self, count: int) -> Iterator[Array]:
        return _split(self.values, count)


AnyArray = StoredArray | MemoryArray


def open_arrays(path: Path) -> dict[str, StoredArray]:
    """An npz's arrays by key, in stored order; an npy's one array under the key ""."""
    with _reading(path), path.open("rb") as file:
        # By content, since np.save adds ".npy" to any name and people rename files.
        if file.read(2) != b"PK":
            file.seek(0)
            return {"": _read_header(file, path, None, path.stat().st_size)}
        arrays = {}
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if entry.filename.endswith(".npy") and not entry.filename.startswith("__MACOSX/"):
                    with archive.open(entry) as member:
                        key = entry.filename.removesuffix(".npy")
                        arrays[key] = _read_header(member, path, entry.filename, entry.file_size)
    if not arrays:
        raise InputError(f"{path} holds no arrays. Save them with numpy.savez.")
    return arrays


def check_numeric(array: AnyArray) -> None:
    """Refuse an array that does not hold numbers."""
    if array.dtype.hasobject:
        raise InputError(
            f"{array} holds pickled Python objects, which are never loaded because they can run code. "
            "Save plain arrays: numpy.savez(file, **arrays_by_input_name), or one file for each sample."
        )
    if array.dtype.kind not in "biuf":
        raise InputError(f"{array} holds {array.dtype} values, where real numbers are needed.")
    if not prod(array.shape):
        raise InputError(f"{array} is empty.")


def _read_header(file: IO[bytes], path: Path, member: str | None, file_bytes: int) -> StoredArray:
    major, _ = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read(file)
    array = StoredArray(path, shape, dtype, member, file.tell(), fortran_order)
    value_bytes = prod(shape) * dtype.itemsize
    if not dtype.hasobject and array.offset + value_bytes > file_bytes:
        raise InputError(
            f"{array} is cut short: it has {file_bytes - array.offset:,} of its {value_bytes:,} bytes. "
            "Save or copy it again."
        )
    if fortran_order and value_bytes > limits.FORTRAN_ARRAY_BYTES:
        raise InputError(
            f"{array} is over the limit of {limits.FORTRAN_ARRAY_BYTES / 1e9:g} GB for an array in Fortran "
            "order. Save numpy.ascontiguousarray(array)."
        )
    return array


def _split(values: Array, count: int) -> Iterator[Array]:
    rows = np.atleast_1d(values)
    rows = rows if len(rows) % count == 0 else rows.ravel()
    # Copies, so that nothing downstream can change the caller's array.
    return (piece.flatten() for piece in np.split(rows, count))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        raise InputError(
            f"{path} is damaged or is not an npy or npz file ({error}). Save it again with numpy."
        ) from error
