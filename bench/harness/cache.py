"""Compiled artifacts, kept between runs and shared safely by runs at the same time.

An entry appears and disappears by one rename. A run holds a shared lock on each entry that it uses, and
removing one takes the exclusive lock.
"""

import fcntl
import hashlib
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import BinaryIO, Self

from pydantic import BaseModel

from npubench.bench.workers.host import Compiled
from npubench.checksums import checksums, seal, unseal
from npubench.errors import InputError
from npubench.files import cache_root
from npubench.storage import CACHE_REMEDY, cannot_write

LIMIT_VARIABLE = "NPUBENCH_CACHE_MB"
_DEFAULT_LIMIT_MB = 4000
_MANIFEST = "entry.json"
_ABANDONED_AFTER_SECONDS = 3600


class _Manifest(BaseModel, ser_json_inf_nan="constants"):
    key: str
    compiled: Compiled
    checksums: dict[str, str]


def cache_key(*parts: object) -> str:
    """A name for the work that `parts` describe, when done by this very source code."""
    text = json.dumps([source_digest(), sys.version, parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def source_digest() -> str:
    """A hash of all of npubench's code that can change an artifact."""
    digest = hashlib.sha256()
    for package in ("backends", "quant", "models", "bench"):
        for folder, children, files in os.walk(import_module(f"npubench.{package}").__path__[0]):
            children[:] = sorted(set(children) - {"__pycache__"})
            for name in sorted(files):
                digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


class ArtifactCache:
    """The folder of compiled models. What `find` and `store` give stays in place until it is closed."""

    def __init__(self) -> None:
        self.folder = cache_root() / "artifacts"
        limit = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_MB)
        if not limit.isdecimal():
            raise InputError(f"{LIMIT_VARIABLE} is {limit!r}; set it to a whole number of megabytes.")
        self.limit_bytes = int(limit) * 10**6
        self._locks = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._locks.close()
        self.shrink(self.limit_bytes)

    def find(self, key: str, serves: Callable[[Compiled], bool] = lambda _: True) -> Compiled | None:
        """An entry that is damaged, or that `serves` turns down, stays free for `store` to replace."""
        entry = self.folder / key
        with ExitStack() as lock, suppress(OSError, ValueError):
            file = lock.enter_context((entry / _MANIFEST).open("rb"))
            fcntl.flock(file, fcntl.LOCK_SH)
            manifest = _Manifest.model_validate_json(unseal(file.read()))
            if (
                _still_in_place(file)
                and serves(manifest.compiled)
                and (manifest.key, manifest.checksums) == (key, checksums(entry / "files"))
            ):
                # A cache that is read-only still serves what it has.
                with suppress(OSError):
                    os.utime(entry)
                self._locks.push(lock.pop_all())
                return _moved(manifest.compiled, entry / "files")
        return None

    def store(self, key: str, compiled: Compiled) -> Compiled:
        """Move the artifact in."""
        entry = self._unlisted()
        self._locks.callback(shutil.rmtree, entry, ignore_errors=True)
        try:
            entry.mkdir(parents=True)
            shutil.move(compiled.artifact.folder, entry / "files")
            manifest = _Manifest(
                key=key, compiled=_moved(compiled, Path()), checksums=checksums(entry / "files")
            )
            (entry / _MANIFEST).write_bytes(seal(manifest.model_dump_json().encode()))
            fcntl.flock(self._locks.enter_context((entry / _MANIFEST).open("rb")), fcntl.LOCK_SH)
        except OSError as error:
            raise cannot_write(self.folder, error, CACHE_REMEDY) from error
        self._remove(self.folder / key)
        # If another run has just stored the same work, this copy serves only this run.
        with suppress(OSError):
            entry = entry.rename(self.folder / key)
        return _moved(compiled, entry / "files")

    def entries(self) -> dict[Path, int]:
        """Each entry's size in bytes, least recently used first."""
        found = []
        for entry in self.folder.glob("[0-9a-f]" * 32):
            with suppress(OSError):
                found.append((entry.stat().st_mtime, entry, _size(entry)))
        return {entry: size for _, entry, size in sorted(found)}

    def shrink(self, limit_bytes: int) -> None:
        """Remove the least recently used entries that no run holds, until the rest fit."""
        entries = self.entries()
        total = sum(entries.values())
        for entry, size in entries.items():
            if total > limit_bytes and self._remove(entry):
                total -= size
        for leftover in self.folder.glob(".unlisted-*"):
            with suppress(OSError):
                if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    self._remove(leftover)

    def _remove(self, entry: Path) -> bool:
        trash = self._unlisted()
        try:
            with (entry / _MANIFEST).open("ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not _still_in_place(file):
                    return False
                entry.rename(trash)
        except OSError:
            return False
        shutil.rmtree(trash, ignore_errors=True)
        return True

    def _unlisted(self) -> Path:
        return self.folder / f".unlisted-{uuid.uuid4().hex}"


def _still_in_place(file: BinaryIO) -> bool:
    """Another run may have replaced the entry between our opening its manifest and locking it."""
    return os.path.samestat(os.fstat(file.fileno()), Path(file.name).stat())


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _moved(compiled: Compiled, folder: Path) -> Compiled:
    return replace(compiled, artifact=replace(compiled.artifact, folder=folder))
