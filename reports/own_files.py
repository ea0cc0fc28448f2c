"""Telling the files that npubench wrote from a user's own, which are never overwritten.

A record or report bears a mark. Any other file is ours while it has the hash in its folder's manifest.
"""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from npubench.errors import InputError
from npubench.files import digest_file, replacing
from npubench.storage import writing_to

MARKDOWN_MARK = "<!-- npubench -->"
QDQ_PRODUCER = "npubench quantize"
ANOTHER_FOLDER = "Give --out another folder."

# What the start of each kind of file holds.
_MARKS = {
    ".json": rb'\A(\{)\r?\n "(?:schema_version|workload)": ',
    ".html": rb'<meta name="generator" content="npubench (\w+)">',
    ".md": rb"\A(%b)" % MARKDOWN_MARK.encode(),
    ".xml": rb'<(testsuites) name="npubench"',
    ".csv": rb"\A(workload,backend,|name,type,position,)",
    ".cix": rb"\A(npubench) simulated ",
    ".onnx": rb"(?s)\A\x08.\x12.(%b)" % QDQ_PRODUCER.encode(),
}
_START_BYTES = 1024
_MANIFEST, _SCRATCH = ".npubench.json", ".npubench-partial"


def mark_of(path: Path) -> str | None:
    """The mark of a file that npubench wrote, or None. A page's mark is the name of its template."""
    try:
        with path.open("rb") as file:
            found = re.search(_MARKS[path.suffix], file.read(_START_BYTES))
    except (OSError, KeyError):
        return None
    return found[1].decode() if found else None


def check_replaceable(folder: Path, names: Sequence[str]) -> None:
    """Raise `InputError` if `folder` has a user's file under one of the names.

    `names` are patterns. The first is the command's record, if it has one.
    """
    _check(folder, (path for name in names for path in folder.glob(name)), next(iter(names), None))


def write_own(path: Path, text: str) -> Path:
    """Write a text file whole, unless that would replace a user's file."""
    _check(path.parent, [path], None)
    with writing_to(path.parent, ANOTHER_FOLDER), replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
    return path


@contextmanager
def own_files(folder: Path, record: str | None = None, lazily: bool = False) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `folder` together if the block completes.

    The caller holds `folder` through `output_folder`. `record` names the command's JSON file. `lazily`
    leaves making the folder to whoever writes first, so that long work which is killed leaves nothing.
    """
    scratch = folder / _SCRATCH
    with writing_to(folder, ANOTHER_FOLDER):
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            if not lazily:
                scratch.mkdir(parents=True)
            yield scratch
            _move_in(scratch, folder, record)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def remove_own(folder: Path, paths: Iterable[Path]) -> None:
    """Remove those of `paths` that `own_files` wrote to `folder`, unless they have changed since."""
    known = _read_manifest(folder)
    left = dict(known)
    for path in paths:
        name = str(path.relative_to(folder))
        if name in known and path.is_file() and digest_file(path) in known[name]:
            path.unlink()
            del left[name]
            with suppress(OSError):
                path.parent.rmdir()
    if left != known:
        _write_manifest(folder, left)


def _move_in(scratch: Path, folder: Path, record: str | None) -> None:
    files = {str(path.relative_to(scratch)): path for path in sorted(scratch.rglob("*")) if path.is_file()}
    _check(folder, map(folder.joinpath, files), record)
    known = _read_manifest(folder)
    new = {name: [digest_file(path)] for name, path in files.items() if not mark_of(path)}
    if new:
        # Until the last file has moved, both versions are ours.
        _write_manifest(folder, known | {name: known.get(name, []) + new[name] for name in new})
    for name in sorted(files, key=lambda name: name == record):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        files[name].replace(folder / name)
    if new:
        _write_manifest(folder, known | new)


def _check(folder: Path, paths: Iterable[Path], record: str | None) -> None:
    known = _read_manifest(folder)
    for path in paths:
        if not path.exists() or mark_of(path):
            continue
        digests = known.get(str(path.relative_to(folder)))
        if digests and path.is_file():
            if digest_file(path) not in digests:
                raise InputError(
                    f"{path} has changed since npubench wrote it, and will not be overwritten. Move it away, "
                    "or give --out another folder."
                )
        elif known or not record or not _came_with(path, folder / record):
            raise InputError(f"npubench did not write {path}, and will not overwrite it. {ANOTHER_FOLDER}")


def _came_with(path: Path, record: Path) -> bool:
    """A folder from 0.2.0 has no manifest. Its record was written last, so a later file is the user's."""
    is_data = path.suffix in (".png", ".npy", ".npz", ".onnx", ".cfg") and path.is_file()
    return is_data and bool(mark_of(record)) and path.stat().st_ctime_ns <= record.stat().st_mtime_ns


def _read_manifest(folder: Path) -> dict[str, list[str]]:
    try:
        return {
            name: list(digests) for name, digests in json.loads((folder / _MANIFEST).read_bytes()).items()
        }
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _write_manifest(folder: Path, digests: dict[str, list[str]]) -> None:
    if not digests:
        (folder / _MANIFEST).unlink()
        return
    with replacing(folder / _MANIFEST) as scratch:
        scratch.write_text(json.dumps(digests, indent=1), encoding="utf-8")
