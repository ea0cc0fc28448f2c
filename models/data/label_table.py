"""Class labels in a CSV or text file, as a spreadsheet or a person saves it."""

import csv
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from npubench.errors import InputError
from npubench.models import limits

# A whole number, also as a spreadsheet (7,0) or numpy.savetxt (7.00e+00) writes it. 7,000 is ambiguous.
_CLASS = re.compile(r"[+-]?[0-9]{1,9}([.,](?!000$)0+)?|[0-9](\.[0-9]+)?[eE]\+0?[0-8]")
_LABEL_HEADING = re.compile(
    r"(true |ground truth |gt )?(labels?|class|target|category|gt|y)( ?(id|index|idx))?"
)
_FILE_HEADING = re.compile(r"(file|image|img|picture|photo)? ?(name|path|file|id)?")
_INDEX_HEADING = re.compile(r"|index|idx|sample|row|id")


@dataclass(frozen=True)
class LabelRow:
    """`key` is the file or the sample's number, where the table has such a column."""

    line: int
    key: str | None
    label: int


def read_label_table(path: Path) -> list[LabelRow]:
    rows = _cells(path)
    start = next((index for index, (_, cells) in enumerate(rows) if _is_heading(cells)), None)
    if start is not None:
        key_column, label_column = _named_columns(rows[start][1], path)
        rows = [row for row in rows[start + 1 :] if row[1] != rows[start][1]]
    else:
        # Whatever comes before the first number is a title, or a heading in other words.
        start = next((index for index, (_, cells) in enumerate(rows) if any(map(_CLASS.fullmatch, cells))), 0)
        rows = rows[start:]
        if len(rows) > 1 and all(_CLASS.fullmatch(",".join(cells)) and cells[1:] for _, cells in rows):
            raise InputError(
                f"{path}: {','.join(rows[0][1])} may be one number with a decimal comma, or two columns. "
                "Add the heading `label`, or `file,label`."
            )
        if len(rows) == 1 and all(map(_CLASS.fullmatch, rows[0][1])):
            rows = [(rows[0][0], [cell]) for cell in rows[0][1]]
        key_column, label_column = _unnamed_columns([cells for _, cells in rows], path)
    table = []
    for line, cells in rows:
        cells = cells + [""] * (max(label_column, key_column or 0) + 1 - len(cells))
        label = cells[label_column]
        if not _CLASS.fullmatch(label) or not (number := float(label.replace(",", "."))).is_integer():
            raise InputError(
                f"{path}, line {line}: {label!r} is not a class number. A label is the index of "
                "the class in the model's output, counting from 0."
            )
        table.append(LabelRow(line, None if key_column is None else cells[key_column], int(number)))
    if not table:
        raise InputError(f"{path} holds no labels.")
    return table


def _cells(path: Path) -> list[tuple[int, list[str]]]:
    """The rows that hold something, with their line numbers."""
    try:
        if path.stat().st_size > limits.LABEL_TEXT_BYTES:
            raise InputError(f"{path} is over the limit of {limits.LABEL_TEXT_BYTES / 1e6:g} MB for labels.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the labels {path}: {error.strerror}.") from error
    # A byte that is not Unicode matters only in a file's name, which then matches no file.
    text = content.decode(json.detect_encoding(content), "replace")
    if "\0" in text:
        raise InputError(f"{path} is not text. Save the labels as CSV, text or npy.")
    lines = text.replace("\ufeff", "").splitlines(keepends=True)
    lines = ["\n" if line.startswith(("# ", "sep=")) else line for line in lines]
    # Ties go to the earlier mark, since a comma may be a decimal one.
    marks = Counter({mark: sum(mark in line for line in lines) for mark in "\t;|,"})
    mark, marked_lines = marks.most_common(1)[0]
    if 2 * marked_lines <= sum(1 for line in lines if line.strip()):
        rows = [(number, _split_at_spaces(line)) for number, line in enumerate(lines, 1)]
    else:
        reader = csv.reader(lines, delimiter=mark, skipinitialspace=True)
        try:
            rows = [(reader.line_num, cells) for cells in reader]
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}. Save it again as CSV.") from error
    stripped = [(number, [cell.strip().strip("\"'") for cell in cells]) for number, cells in rows]
    return [(number, cells) for number, cells in stripped if any(cells)]


def _split_at_spaces(line: str) -> list[str]:
    """A file's name may hold spaces of its own."""
    words = line.split()
    if all(map(_CLASS.fullmatch, words)):
        return words
    label_first = _CLASS.fullmatch(words[0]) and not _CLASS.fullmatch(words[-1])
    return line.split(None, 1) if label_first else line.rsplit(None, 1)


def _plain(heading: str) -> str:
    return " ".join(re.findall("[a-z0-9]+", heading.lower()))


def _is_heading(cells: list[str]) -> bool:
    return not any(map(_CLASS.fullmatch, cells)) and any(
        _LABEL_HEADING.fullmatch(_plain(each)) for each in cells
    )


def _named_columns(heading: list[str], path: Path) -> tuple[int | None, int]:
    names = [_plain(cell) for cell in heading]
    labels = [column for column, name in enumerate(names) if _LABEL_HEADING.fullmatch(name)]
    numbered = [column for column in labels if names[column].endswith(("id", "index", "idx"))]
    if len(numbered or labels) > 1:
        listed = " and ".join(repr(heading[column]) for column in labels)
        raise InputError(f"{path} has the columns {listed}, either of which could be the label. Keep one.")
    others = [column for column in range(len(names)) if column not in labels]
    named = [column for column in others if names[column]]
    files = [column for column in named if _FILE_HEADING.fullmatch(names[column]) and names[column] != "id"]
    indexes = [column for column in named if _INDEX_HEADING.fullmatch(names[column])]
    return next(iter(files or indexes or named), None), (numbered or labels)[0]


def _unnamed_columns(rows: list[list[str]], path: Path) -> tuple[int | None, int]:
    used = sorted({column for cells in rows for column, cell in enumerate(cells) if cell})
    if len(used) > 2:
        raise InputError(f"{path} has {len(used)} columns. Head the two that matter `file` and `label`.")
    if len(used) < 2:
        return None, used[0] if used else 0
    first, last = used
    ends_with_class = len(rows[0]) > last and _CLASS.fullmatch(rows[0][last])
    return (first, last) if ends_with_class else (last, first)
