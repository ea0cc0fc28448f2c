"""The folder that a command writes to."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from npubench.errors import InputError
from npubench.locks import lock_folder
from npubench.reports.own_files import ANOTHER_FOLDER
from npubench.storage import cannot_write, concerns, is_refused_write, writing_to

DEFAULT_PARENT = Path("bench-out")


class FolderInUseError(InputError):
    """Another command is writing to the folder."""


@contextmanager
def output_folder(out: str | Path | bool, name: str) -> Iterator[Path | None]:
    """Make, try and lock the folder before the work starts, and remove it if the work leaves it empty."""
    if out is False:
        yield None
        return
    folder = DEFAULT_PARENT if out is True else Path(out).expanduser()
    with ExitStack() as held:
        with writing_to(folder, ANOTHER_FOLDER):
            made = out is True or not folder.exists()
            if out is True:
                stem = f"{datetime.now():%Y%m%d-%H%M%S}-" + re.sub(r"[^\w.-]+", "_", name)[:40]
                folder = new_folder(folder, stem, "-")
            folder.mkdir(parents=True, exist_ok=True)
            hold_folder(folder, held, ANOTHER_FOLDER)
            if made:
                held.callback(_remove_if_empty, folder)
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(b"\0")
        try:
            yield folder
        except OSError as error:
            if not (is_refused_write(error) and concerns(error, folder)):
                raise
            raise cannot_write(folder, error, ANOTHER_FOLDER) from error


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def hold_folder(folder: Path, held: ExitStack, advice: str) -> None:
    """Lock a folder for as long as `held` is open, or raise `FolderInUseError`."""
    if not lock_folder(folder, held, wait=False):
        raise FolderInUseError(f"Another command is writing to {folder}. {advice}")


def new_folder(parent: Path, stem: str, separator: str) -> Path:
    """Make a folder named `stem`, numbered from 2 if another command has taken that name."""
    parent.mkdir(parents=True, exist_ok=True)
    for attempt in count(1):
        folder = parent / (stem if attempt == 1 else f"{stem}{separator}{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
