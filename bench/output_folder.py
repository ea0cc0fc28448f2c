"""The folder that a command writes to."""

import errno
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from npubench.errors import InputError

DEFAULT_PARENT = Path("bench-out")


@contextmanager
def output_folder(out: str | Path | bool, name: str) -> Iterator[Path | None]:
    """Made and tried before the work starts, and taken away again if the work leaves nothing in it."""
    if out is False:
        yield None
        return
    folder = DEFAULT_PARENT if out is True else Path(out).expanduser()
    made = out is True or not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if out is True:
            folder = _new_folder(folder, name)
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({error.strerror}). Give --out another folder."
        ) from error
    try:
        yield folder
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(f"The disk of {folder} is full. Make room, or give --out another folder.") from error
    finally:
        if made:
            with suppress(OSError):
                folder.rmdir()


def _new_folder(parent: Path, name: str) -> Path:
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-" + re.sub(r"[^\w.-]+", "_", name)[:40]
    for attempt in count(1):
        folder = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
