"""The files that msame reads and writes."""

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import numpy as np

from npubench.backends.ascend.client import DeviceBuffer
from npubench.bench.output_folder import hold_folder, new_folder
from npubench.errors import InputError
from npubench.models.graph import Array

_SUFFIXES = (".bin", ".npy")


def find_samples(text: str, inputs: Sequence[DeviceBuffer]) -> tuple[list[tuple[Path, ...]], bool]:
    """Each sample's files, and whether they came from folders. Folders are paired in name order."""
    paths = [Path(part.strip()).expanduser() for part in text.split(",") if part.strip()]
    if not paths:
        return [()], False
    if len(paths) != len(inputs):
        names = ", ".join(binding.name for binding in inputs)
        raise InputError(
            f"--input has {len(paths)} entries, but the model has {len(inputs)} inputs: {names}."
        )
    if not any(path.is_dir() for path in paths):
        return [tuple(paths)], False
    columns = [_listing(path) for path in paths]
    if len({len(column) for column in columns}) > 1:
        counts = ", ".join(f"{len(column)} in {path}" for path, column in zip(paths, columns, strict=True))
        raise InputError(f"Each input needs as many files as the others, but there are {counts}.")
    if len({file.stem for file in columns[0]}) < len(columns[0]):
        raise InputError(
            f"Two files in {paths[0]} differ only in their suffix, so their outputs would clash."
        )
    return list(zip(*columns, strict=True)), True


def _listing(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give --input all files or all folders.")
    files = sorted(
        x for x in folder.iterdir() if x.suffix.lower() in _SUFFIXES and not x.name.startswith(".")
    )
    if not files:
        raise InputError(f"{folder} has no .bin or .npy file.")
    return files


def read_input(path: Path, binding: DeviceBuffer, shape: tuple[int, ...], size: int) -> Array:
    """A .bin or .npy file, checked against the input that it feeds."""
    wanted = f"{binding.name} takes {size} bytes: {binding.dtype} {list(shape)}"
    is_array = path.suffix.lower() == ".npy"
    try:
        values: Array = np.lib.format.open_memmap(path, "r") if is_array else np.memmap(path, np.uint8, "r")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    # NV12 has fewer bytes than its dimensions say, so any shape of the right size will do for it.
    is_plain = size == np.prod(shape) * binding.dtype.itemsize
    lengths = [[length for length in each if length != 1] for each in (values.shape, shape)]
    is_misshapen = is_plain and len(lengths[0]) > 1 and lengths[0] != lengths[1]
    if is_array and (values.dtype != binding.dtype or is_misshapen):
        raise InputError(f"{path} holds {values.dtype} {list(values.shape)}, but {wanted}.")
    if values.nbytes != size:
        raise InputError(f"{path} has {values.nbytes} bytes, but {wanted}.")
    return np.array(values, order="C")


def claim_folder(parent: Path, name: str | None, held: ExitStack) -> Path:
    """The folder called `name`, or a new one named by the time, locked for as long as `held`."""
    folder = parent / name if name else new_folder(parent, f"{datetime.now():%Y%m%d_%H%M%S}", "_")
    folder.mkdir(parents=True, exist_ok=True)
    hold_folder(folder, held, "Give --output_dirname another name.")
    return folder


def write_output(path: Path, values: Array) -> None:
    """Write an output as .bin, .npy or text, by the path's suffix."""
    if path.suffix == ".bin":
        values.tofile(path)
    elif path.suffix == ".npy":
        np.save(path, values)
    else:
        rows = values.reshape(-1, values.shape[-1] if values.ndim and values.size else 1)
        np.savetxt(path, rows, fmt="%.9g" if values.dtype.kind == "f" else "%d")
