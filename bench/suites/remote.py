"""What a Dask worker does for a suite. Its copies of the files lie in its own scratch folder."""

import json
import shutil
from pathlib import Path

from distributed import get_worker

from npubench.bench.progress import Progress
from npubench.bench.suites.cell import run_job
from npubench.bench.suites.parcel import mirrored
from npubench.errors import InputError

#: Files travel in pieces, so that no machine holds a whole one in memory.
PIECE_BYTES = 8 << 20


def _folder(token: str) -> Path:
    return Path(get_worker().local_directory, f"npubench-{token}").absolute()


def store_piece(token: str, path: str, offset: int, piece: bytes) -> None:
    copy = mirrored(_folder(token) / "files", path)
    copy.parent.mkdir(parents=True, exist_ok=True)
    with copy.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(piece)


def run_cell(token: str, job: str, writes_files: bool) -> str:
    """A `CellResult` as JSON, with paths as the user knows them."""
    root, out = _folder(token) / "files", _folder(token) / "out"
    shutil.rmtree(out, ignore_errors=True)
    try:
        result = run_job(mirrored(root, job), root, out if writes_files else None, Progress())
    except InputError as error:
        raise InputError(str(error).replace(str(root), "")) from None
    return result.to_json().replace(json.dumps(str(root), ensure_ascii=False)[1:-1], "")


def read_piece(token: str, name: str, offset: int) -> bytes:
    with (_folder(token) / "out" / name).open("rb") as file:
        file.seek(offset)
        return file.read(PIECE_BYTES)


def clean_up(token: str) -> None:
    shutil.rmtree(_folder(token), ignore_errors=True)
