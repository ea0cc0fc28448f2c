"""What a Dask worker does for a suite. Its copies of the files lie in its own scratch folder."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distributed import get_worker

from npubench.bench.private_paths import hide_paths
from npubench.bench.progress import Progress
from npubench.bench.suites.cell import run_job
from npubench.bench.suites.parcel import mirrored
from npubench.errors import InputError
from npubench.reports.own_files import ANOTHER_FOLDER
from npubench.storage import writing_temporary_files, writing_to

#: Files travel in pieces, so that no machine holds a whole one in memory.
PIECE_BYTES = 8 << 20
_REMEDY = "Make room there, or start `dask worker` with another --local-directory."


class WorkerLostError(Exception):
    """The worker is gone, or the one at its address is new and has none of its files."""


def _folder(token: str) -> Path:
    return Path(get_worker().local_directory, f"npubench-{token}").absolute()


@contextmanager
def _begun(token: str) -> Iterator[Path]:
    """Dask hands a dead worker's task to the next one at that address."""
    folder = _folder(token)
    if not folder.is_dir():
        raise WorkerLostError
    with writing_to(folder.parent, _REMEDY):
        yield folder


def begin(token: str) -> bool:
    """Whether the worker is new to this suite."""
    folder = _folder(token)
    is_new = not folder.is_dir()
    with writing_to(folder.parent, _REMEDY):
        folder.mkdir(parents=True, exist_ok=True)
    return is_new


def store_piece(token: str, path: str, offset: int, piece: bytes) -> None:
    """Write a piece of this worker's copy of a file."""
    with _begun(token) as folder:
        copy = mirrored(folder / "files", path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(piece)


def run_cell(token: str, job: str, writes_files: bool) -> str:
    """A `CellResult` as JSON, with paths as the user knows them."""
    with _begun(token) as folder:
        root, out = folder / "files", folder / "out"
        shutil.rmtree(out, ignore_errors=True)
    try:
        with writing_temporary_files():
            result = run_job(mirrored(root, job), root, out if writes_files else None, Progress())
    except InputError as error:
        raise InputError(str(error).replace(str(root), "").replace(ANOTHER_FOLDER, _REMEDY)) from None
    result = result.model_validate_json(
        result.to_json().replace(json.dumps(str(root), ensure_ascii=False)[1:-1], "")
    )
    hide_paths(result.runs)
    return result.to_json()


def read_piece(token: str, name: str, offset: int) -> bytes:
    """A piece of a file that the last cell wrote, empty at its end."""
    with _begun(token) as folder, (folder / "out" / name).open("rb") as file:
        file.seek(offset)
        return file.read(PIECE_BYTES)


def clean_up(token: str) -> None:
    """Remove this worker's files of a suite."""
    shutil.rmtree(_folder(token), ignore_errors=True)
