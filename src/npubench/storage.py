"""Folders that are full or read-only, reported as bad input that names the folder."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from npubench.errors import InputError

CACHE_REMEDY = "Run `bench cache --clear`, or set NPUBENCH_CACHE_DIR to another folder."

_REFUSALS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
# Failures that carry no such code: numpy's short write, tempfile's search for a folder, and shutil's list.
_UNCODED = ("requested and", "No usable temporary directory", *(f"[Errno {code}]" for code in _REFUSALS))
_PROBE_BYTES = 1 << 16


@contextmanager
def writing_to(folder: Path, remedy: str) -> Iterator[None]:
    """For a block that writes to `folder`. A refusal that names no file is taken to be this folder's."""
    try:
        yield
    except OSError as error:
        if not (concerns(error, folder) or (is_refused_write(error) and not _named_files(error))):
            raise
        raise cannot_write(folder, error, remedy) from error


@contextmanager
def writing_temporary_files() -> Iterator[None]:
    """For a whole command. `--out` and the cache answer for themselves, which leaves the temporary folder."""
    try:
        yield
    except OSError as error:
        if not (is_refused_write(error) or (isinstance(error, PermissionError) and _named_files(error))):
            raise
        files, temporary = _named_files(error), Path(tempfile.tempdir or "the temporary folder")
        if files and not concerns(error, temporary):
            raise InputError(f"Cannot use {files[-1]} ({error.strerror}).") from error
        raise cannot_write(temporary, error, "Make room, or set TMPDIR to another folder.") from error


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder for native code, which may meet a full disk with an odd error or with none."""
    with writing_temporary_files(), tempfile.TemporaryDirectory(prefix="npubench-") as name:
        try:
            yield Path(name)
        finally:
            check_temporary_room()


def check_temporary_room() -> None:
    """Refuse to go on if the temporary folder cannot be written."""
    with writing_temporary_files(), tempfile.TemporaryFile() as probe:
        probe.write(bytes(_PROBE_BYTES))


def is_refused_write(error: OSError) -> bool:
    """Whether an error comes of a full or read-only folder."""
    return error.errno in _REFUSALS or any(words in str(error) for words in _UNCODED)


def concerns(error: OSError, folder: Path) -> bool:
    """Whether the error names the folder, something in it, or a parent that could not be made."""
    folder = folder.absolute()
    return any(file.is_relative_to(folder) or folder.is_relative_to(file) for file in _named_files(error))


def cannot_write(folder: Path, error: OSError, remedy: str) -> InputError:
    """The error that names a folder which could not be written."""
    return InputError(f"Cannot write to {folder} ({error.strerror or 'the disk is full'}). {remedy}")


def _named_files(error: OSError) -> list[Path]:
    names = (error.filename, error.filename2)
    return [Path(name).absolute() for name in names if isinstance(name, str | Path)]
