"""Telling the files that npubench wrote from a user's own, which are never overwritten."""

import re
from collections.abc import Sequence
from pathlib import Path

from npubench.errors import InputError
from npubench.files import replacing

MARKDOWN_MARK = "<!-- npubench -->"

# What the start of each kind of file holds.
_MARKS = {
    ".json": rb'\A(\{)\r?\n "(?:schema_version|workload)": ',
    ".html": rb'<meta name="generator" content="npubench (\w+)">',
    ".md": rb"\A(%b)" % MARKDOWN_MARK.encode(),
    ".xml": rb'<(testsuites) name="npubench"',
    ".csv": rb"\A(workload,backend,|name,type,position,)",
}
_START_BYTES = 1024


def mark_of(path: Path) -> str | None:
    """None unless npubench wrote the file. A page's mark is the name of its template."""
    try:
        with path.open("rb") as file:
            found = re.search(_MARKS[path.suffix], file.read(_START_BYTES))
    except OSError:
        return None
    return found[1].decode() if found else None


def check_replaceable(folder: Path, names: Sequence[str]) -> None:
    """`names` are patterns. The first is the record, which vouches for the files that can bear no mark."""
    for path in (path for name in names for path in folder.glob(name)):
        if not mark_of(path if path.suffix in _MARKS else folder / names[0]):
            raise InputError(
                f"npubench did not write {path}, and will not overwrite it. Give --out another folder."
            )


def write_own(path: Path, text: str) -> Path:
    check_replaceable(path.parent, [path.name])
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
    return path
