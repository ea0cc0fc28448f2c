"""The true class of each evaluation sample."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath

import numpy as np

from npubench.errors import InputError
from npubench.findings import name_some
from npubench.models.data.arrays import AnyArray, MemoryArray, check_numeric, open_arrays
from npubench.models.data.fitting import convert
from npubench.models.data.folders import kind_of
from npubench.models.data.label_table import LabelRow, read_label_table
from npubench.models.data.sources import StoredDataset
from npubench.models.graph import Array, TensorSpec


def read_classes(labels: Path | Array, scores: TensorSpec, data: StoredDataset) -> Array:
    """One class for each sample, or a row of them where the model takes a batch."""
    batch = scores.shape[0] if len(scores.shape) > 1 else 1
    classes, count = scores.size // batch, len(data) * batch + data.left_out
    origin = str(labels) if isinstance(labels, Path) else "The array of labels"
    files = data.sample_files(count)
    if isinstance(labels, Path) and kind_of(labels) != "arrays":
        values = _from_table(read_label_table(labels), files, labels)
    else:
        values = _from_array(_only_array(labels), count, classes)
        _check_order_is_plain(files, origin)
    if len(values) != count:
        raise InputError(f"{origin} has {len(values)} labels, but {data.origin} has {count} samples.")
    if outside := values[(values < 0) | (values >= classes)].tolist():
        raise InputError(
            f"{origin} has the label {outside[0]}, but the output {scores.name!r} has classes "
            f"0 to {classes - 1}."
        )
    values = values[: count - data.left_out]
    return values.reshape(len(data), batch) if batch > 1 else values


def _only_array(labels: Path | Array) -> AnyArray:
    if not isinstance(labels, Path):
        return MemoryArray(labels)
    arrays = open_arrays(labels)
    keys = [key for key in arrays if len(arrays) == 1 or key in ("label", "labels", "y")]
    if len(keys) != 1:
        raise InputError(f"{labels} has the arrays {name_some(list(arrays))}. Save the labels as `labels`.")
    return arrays[keys[0]]


def _from_array(array: AnyArray, count: int, classes: int) -> Array:
    check_numeric(array)
    if array.shape == (count, classes):
        return np.array([row.argmax() for row in array.pieces(count)], np.int64)
    if np.prod(array.shape) > 1000 * count:
        raise InputError(f"{array} has shape {array.shape}, where {count} class numbers are needed.")
    return convert(next(array.pieces(1)), np.dtype(np.int64), str(array))


def _from_table(rows: list[LabelRow], files: Sequence[Path], path: Path) -> Array:
    keys = [row.key for row in rows if row.key is not None]
    numbers = sorted(int(key) for key in keys if key.isdecimal())
    counts_samples = numbers in (list(range(len(rows))), list(range(1, len(rows) + 1)))
    if keys and files and (not counts_samples or all(file.stem.isdecimal() for file in files)):
        return _by_file(rows, files, path)
    _check_order_is_plain(files, str(path))
    if counts_samples:
        rows = sorted(rows, key=lambda row: int(row.key or 0))
    return np.array([row.label for row in rows], np.int64)


def _by_file(rows: list[LabelRow], files: Sequence[Path], path: Path) -> Array:
    """A row and a file match when their names do, and their folders as far as both give them."""
    by_name: defaultdict[str, list[tuple[list[str], LabelRow]]] = defaultdict(list)
    for row in rows:
        name, *folders = _parts_upward(row.key or "")
        by_name[name].append((folders, row))
    values, missing = [], []
    for file in files:
        name, *folders = _parts_upward(file.as_posix())
        depths = [(_shared_depth(folders, theirs), row) for theirs, row in by_name[name]]
        deepest = max((depth for depth, _ in depths), default=0)
        matches = [row for depth, row in depths if depth == deepest]
        matches = [row for row in matches if (row.key or "").endswith(file.suffix)] or matches
        if len({row.label for row in matches}) > 1:
            lines = " and ".join(str(row.line) for row in matches[:2])
            raise InputError(f"{path} gives {file.name} different labels, on lines {lines}. Keep one.")
        values += [row.label for row in matches[:1]]
        missing += [] if matches else [file.name]
    if missing:
        raise InputError(
            f"{path} has no label for {name_some(missing)}. Its first row, on line {rows[0].line}, is for "
            f"{rows[0].key!r}. Give each file a row, and save as UTF-8 if names look garbled."
        )
    return np.array(values, np.int64)


def _parts_upward(text: str) -> list[str]:
    """A path's name without its data suffix, then its folders, innermost first."""
    path = PurePosixPath(unicodedata.normalize("NFC", text).replace("\\", "/"))
    name = path.stem if kind_of(Path(path)) else path.name
    # Spreadsheets drop the leading zeros of a name that is a number.
    return [name.lstrip("0") if name.isdecimal() else name, *reversed(path.parent.parts)]


def _shared_depth(first: list[str], second: list[str]) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((depth for depth, (one, other) in enumerate(pairs) if one != other), len(pairs))


def _check_order_is_plain(files: Sequence[Path], origin: str) -> None:
    for earlier, later in pairwise(files):
        if earlier.parts > later.parts:
            raise InputError(
                f"{origin} lists labels by position, but whether {earlier.name} comes before "
                f"{later.name} depends on how the names are sorted. Use a CSV with `file` and "
                "`label` columns."
            )
