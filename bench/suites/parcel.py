"""An object with the files that it names, in a form that another machine can open.

Parcels are pickles. They are written to a private folder by this program, and never read from a user's.
"""

import os
import pickle
from pathlib import Path
from typing import IO, Any

#: Where a machine's own files are.
HERE = Path("/")


def mirrored(root: Path, path: str | Path) -> Path:
    """Another machine's file under `root`. Its neighbours stay its neighbours."""
    return root / os.path.normpath(path).lstrip("/")


class _Packer(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.paths: set[Path] = set()

    def persistent_id(self, value: Any) -> str | None:
        if not isinstance(value, Path):
            return None
        self.paths.add(value.absolute())
        return str(value.absolute())


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: IO[bytes], root: Path) -> None:
        super().__init__(file)
        self._root = root

    def persistent_load(self, path: Any) -> Path:
        return Path(path) if self._root == HERE else mirrored(self._root, path)


def pack(value: object, path: Path) -> set[Path]:
    """Write the parcel, and give the files that must travel, itself among them."""
    with path.open("wb") as file:
        packer = _Packer(file)
        packer.dump(value)
    return {path, *filter(Path.is_file, packer.paths)}


def unpack(path: Path, root: Path) -> Any:
    """Read a parcel. Every path inside now leads to the copy under `root`."""
    with path.open("rb") as file:
        return _Unpacker(file, root).load()
