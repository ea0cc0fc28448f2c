"""Which row of a label table is for which sample."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath

from npubench.errors import InputError
from npubench.findings import name_some
from npubench.models.data.folders import kind_of
from npubench.models.data.label_table import LabelRow, whole_number


def rows_of_samples(rows: list[LabelRow], files: Sequence[Path], origin: str) -> list[LabelRow]:
    """The table's rows in the samples' order. `files` is empty where the samples are not a file each."""
    keys = [row.key for row in rows if row.key is not None]
    numbers = sorted(number for key in keys if (number := whole_number(key)) is not None)
    counts_samples = numbers in (list(range(len(rows))), list(range(1, len(rows) + 1)))
    if keys and files and (not counts_samples or all(file.stem.isdecimal() for file in files)):
        return _by_file(rows, files, origin)
    if keys and not counts_samples:
        raise InputError(
            f"{origin} gives labels by name or id ({name_some([repr(key) for key in keys])}), but the data's "
            "samples have only positions. Give a file for each sample, number the rows from 0 as the samples "
            "lie, or list the labels alone in that order."
        )
    check_order_is_plain(files, origin)
    return sorted(rows, key=lambda row: whole_number(row.key or "") or 0)


def check_order_is_plain(files: Sequence[Path], origin: str) -> None:
    """Refuse labels without names where the files' order is in doubt."""
    for earlier, later in pairwise(files):
        if earlier.parts > later.parts:
            raise InputError(
                f"{origin} lists labels by position, but whether {earlier.name} comes before "
                f"{later.name} depends on how the names are sorted. Use a CSV with `file` and "
                "`label` columns."
            )


def _by_file(rows: list[LabelRow], files: Sequence[Path], origin: str) -> list[LabelRow]:
    """Each file takes the row of its name that shares most of its folders, and no row serves two folders."""
    table = _Rows(rows)
    found = {file: table.nearest(file) for file in files}
    claims: defaultdict[LabelRow, list[tuple[int, Path]]] = defaultdict(list)
    for file, (depth, matches) in found.items():
        if len({row.number if row.number is not None else row.label for row in matches}) > 1:
            lines = " and ".join(str(row.line) for row in matches[:2])
            raise InputError(f"{origin} gives {_short(file)} different labels, on lines {lines}. Keep one.")
        if matches:
            claims[matches[0]].append((depth, file))
    chosen: dict[Path, LabelRow] = {}
    for row, claimants in claims.items():
        deepest = max(depth for depth, _ in claimants)
        owners = [file for depth, file in claimants if depth == deepest]
        if rival := next((file for file in owners if file.parent != owners[0].parent), None):
            raise InputError(
                f"In {origin}, {row.key!r} could be {owners[0]} or {rival}. Give each file a row, with its "
                "folder."
            )
        chosen |= dict.fromkeys(owners, row)
    if missing := [_short(file) for file in files if file not in chosen]:
        raise InputError(
            f"{origin} has no label for {name_some(missing)}. Its first is for {rows[0].key!r}. Give each "
            "file a row, and save as UTF-8 if names look garbled."
        )
    return [chosen[file] for file in files]


class _Rows:
    """A table by the ends of its paths: a name, then none or more of its folders, innermost first."""

    def __init__(self, rows: list[LabelRow]) -> None:
        self._by_end: defaultdict[tuple[str, ...], list[tuple[tuple[str, ...], LabelRow]]] = defaultdict(list)
        self._folders: set[tuple[str, ...]] = set()
        for row in rows:
            parts = _parts_upward(row.key or "")
            for length in range(1, len(parts) + 1):
                self._by_end[parts[:length]].append((parts, row))
                self._folders.add(parts[1:length])

    def nearest(self, file: Path) -> tuple[int, list[LabelRow]]:
        """The rows whose paths end most like the file's, and in how many parts."""
        own = _parts_upward(file.as_posix())
        depth = next((length for length in range(len(own), 0, -1) if own[:length] in self._by_end), 0)
        alike = self._by_end.get(own[:depth], [])
        name_repeats = len({theirs for theirs, _ in alike}) > 1

        def is_for_another(theirs: tuple[str, ...]) -> bool:
            # Data is renamed and regrouped, so a folder that differs counts only with a second sign.
            if depth >= min(len(theirs), len(own)):
                return False
            has_own_rows = own[1 : depth + 1] in self._folders
            return name_repeats or has_own_rows or (file.parents[depth] / theirs[depth]).is_dir()

        matches = [row for theirs, row in alike if not is_for_another(theirs)]
        return depth, [row for row in matches if (row.key or "").endswith(file.suffix)] or matches


def _parts_upward(text: str) -> tuple[str, ...]:
    """A path's name without its data suffix, then its folders, innermost first."""
    path = PurePosixPath(unicodedata.normalize("NFC", text).replace("\\", "/"))
    name = path.stem if kind_of(Path(path)) else path.name
    folders = [folder for folder in reversed(path.parent.parts) if folder not in ("..", "/")]
    # Spreadsheets drop the leading zeros of a name that is a number.
    return (name.lstrip("0") if name.isdecimal() else name, *folders)


def _short(file: Path) -> str:
    return f"{file.parent.name}/{file.name}"
