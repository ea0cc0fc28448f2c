"""The cells that an unfinished suite has finished, kept in its output folder."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from npubench.bench.output_folder import DEFAULT_PARENT, output_folder
from npubench.bench.suites.cell import Cell, CellResult
from npubench.bench.suites.locks import lock_folder
from npubench.errors import InputError
from npubench.files import replacing


class Journal:
    """With no `folder`, nothing is kept."""

    def __init__(self, folder: Path | None, name: str) -> None:
        self.folder = folder
        self._entries = folder and folder / name

    def find(self, cell: Cell) -> CellResult | None:
        if self.folder and self._entries:
            with suppress(OSError, ValueError):
                result = CellResult.model_validate_json((self._entries / f"{cell.key}.json").read_bytes())
                files = (file for run in result.runs for file in run.files.values())
                if all((self.folder / cell.folder / file).is_file() for file in files):
                    return result
        return None

    def add(self, cell: Cell, result: CellResult) -> None:
        if self._entries:
            with replacing(self._entries / f"{cell.key}.json") as scratch:
                scratch.write_text(result.to_json(), encoding="utf-8")

    def clear(self) -> None:
        if self._entries:
            shutil.rmtree(self._entries, ignore_errors=True)


@contextmanager
def open_journal(out: str | Path | bool, suite: Path) -> Iterator[Journal]:
    """Where `out` is True, the latest folder that this suite left unfinished serves again."""
    name = ".unfinished"
    with ExitStack() as held:
        if out is True:
            name += "-" + hashlib.sha256(bytes(suite.absolute())).hexdigest()[:12]
            earlier = sorted((path.parent for path in DEFAULT_PARENT.glob(f"*/{name}")), reverse=True)
            if resumed := next((folder for folder in earlier if lock_folder(folder, held, wait=False)), None):
                yield Journal(held.enter_context(output_folder(resumed, suite.stem)), name)
                return
        folder = held.enter_context(output_folder(out, suite.stem))
        if folder and not lock_folder(folder, held, wait=False):
            raise InputError(f"Another suite is writing to {folder}. Give --out another folder.")
        yield Journal(folder, name)
