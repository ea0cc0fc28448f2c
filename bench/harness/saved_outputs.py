"""Writing every sample's outputs to one npz, without holding them in memory."""

import shutil
import tempfile
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np

from npubench.files import replacing
from npubench.models.graph import Array, Tensors


class _Spool:
    """One output's samples in a nameless file, which vanishes even if the process is killed."""

    def __init__(self, file: IO[bytes], first: Array) -> None:
        self._file = file
        self._dtype = np.result_type(first.dtype, np.float32)
        self._row_shape = first.shape[1:]
        self._values = self._rows = 0

    def add(self, tensor: Array) -> None:
        if tensor.shape[1:] != self._row_shape:
            # Shapes that follow the data can only be joined flat.
            self._row_shape = ()
        tensor = np.ascontiguousarray(tensor, self._dtype)
        self._file.write(tensor.data)
        self._values += tensor.size
        self._rows += len(tensor)

    def write_npy(self, target: IO[bytes]) -> None:
        shape = (self._rows, *self._row_shape) if self._row_shape else (self._values,)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(target, header)
        self._file.seek(0)
        shutil.copyfileobj(self._file, target)


class SavedOutputs:
    """One backend's outputs, spooled to disk until they are written as an npz.

    `files` owns the spools, which lie in `folder` because the temporary folder may be in memory.
    """

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self._folder, self._files = folder, files
        self._spools: dict[str, _Spool] = {}

    def add(self, outputs: Tensors) -> None:
        for name, tensor in outputs.items():
            if name not in self._spools:
                self._folder.mkdir(exist_ok=True)
                file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                self._files.callback(_discard, file)
                self._spools[name] = _Spool(file, tensor)
            self._spools[name].add(tensor)

    def write(self, path: Path) -> None:
        with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            for name, spool in self._spools.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    spool.write_npy(member)


def _discard(file: IO[bytes]) -> None:
    # On a full disk, closing fails as the write did.
    with suppress(OSError):
        file.close()
