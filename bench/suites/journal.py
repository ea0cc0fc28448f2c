"""The cells that an unfinished suite has finished, kept in its output folder."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from npubench.bench.output_folder import DEFAULT_PARENT, FolderInUseError, output_folder
from npubench.bench.suites.cell import Cell, CellResult
from npubench.checksums import checksums, seal, unseal
from npubench.files import replacing
from npubench.reports.schemas.base import Record


class _Entry(Record):
    result: CellResult
    checksums: list[dict[str, str]]


class Journal:
    """The finished cells of a suite, from which it resumes. With no `folder`, nothing is kept."""

    def __init__(self, folder: Path | None, name: str) -> None:
        self.folder = folder
        self._entries = folder and folder / name

    def find(self, cell: Cell) -> CellResult | None:
        """None too if the entry or one of the cell's files is damaged."""
        if self._entries:
            with suppress(OSError, ValueError):
                entry = _Entry.model_validate_json(unseal((self._entries / cell.key).read_bytes()))
                if entry.checksums == self._checksums(cell, entry.result):
                    return entry.result
        return None

    def add(self, cell: Cell, result: CellResult) -> None:
        """A failure is not kept, since its cause may have been what interrupted the suite."""
        if self._entries and all(run.status != "failed" for run in result.runs):
            entry = _Entry(result=result, checksums=self._checksums(cell, result))
            with replacing(self._entries / cell.key) as scratch:
                scratch.write_bytes(seal(entry.to_json().encode()))

    def _checksums(self, cell: Cell, result: CellResult) -> list[dict[str, str]]:
        assert self.folder
        return [checksums(self.folder / cell.folder / x) for run in result.runs for x in run.files.values()]

    def clear(self) -> None:
        if self._entries:
            shutil.rmtree(self._entries, ignore_errors=True)


@contextmanager
def open_journal(out: str | Path | bool, suite: Path) -> Iterator[Journal]:
    """Claim a suite's output folder, and give its journal.

    Where `out` is True, the latest folder that this suite left unfinished serves again.
    """
    name = ".unfinished"
    with ExitStack() as held:
        if out is True:
            name += "-" + hashlib.sha256(bytes(suite.absolute())).hexdigest()[:12]
            for earlier in sorted(DEFAULT_PARENT.glob(f"*/{name}"), reverse=True):
                try:
                    folder = held.enter_context(output_folder(earlier.parent, suite.stem))
                except FolderInUseError:
                    continue
                yield Journal(folder, name)
                return
        yield Journal(held.enter_context(output_folder(out, suite.stem)), name)
