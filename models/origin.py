"""A tuned model's record of the float model that it came from."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from pydantic import BaseModel, ValidationError

from npubench.errors import InputError
from npubench.files import cache_root, replacing
from npubench.models.onnx_file import read_onnx

_KEY = "npubench.original"


class Origin(BaseModel):
    """The model that a tuned file was made from.

    `digest` covers the file and its side files. `pins` are the inputs that tuning turned into constants.

    A tuned model is handed on, so it names no folder outside the project: `path` is only the file's name,
    except in files of 0.2.0. The cache remembers the whole path, for a tuned model that is moved alone.
    """

    path: str
    relative_path: str
    digest: str
    pins: dict[str, Any] = {}

    @classmethod
    def of(cls, original: Path, folder: Path, pins: dict[str, Any]) -> "Origin":
        """For a tuned model that will be saved in `folder`."""
        # The file itself stays unresolved: side files lie beside the link in a Hugging Face cache.
        original = original.parent.resolve() / original.name
        relative = _public_route(original, folder.resolve())
        origin = cls(path=original.name, relative_path=relative, digest=read_onnx(original)[1], pins=pins)
        with suppress(OSError), replacing(origin._reminder) as scratch:
            scratch.write_bytes(bytes(original))
        return origin

    def by_name(self) -> "Origin":
        """For a model that is tuned again elsewhere, where the old routes would mislead."""
        name = Path(self.path).name
        return self.model_copy(update={"path": name, "relative_path": name})

    @classmethod
    def stored_in(cls, model: onnx.ModelProto) -> "Origin | None":
        for entry in model.metadata_props:
            if entry.key == _KEY:
                with suppress(ValidationError):
                    return cls.model_validate_json(entry.value)
        return None

    def store_in(self, model: onnx.ModelProto) -> None:
        model.metadata_props.add(key=_KEY, value=self.model_dump_json())

    def places(self, tuned: Path) -> list[Path]:
        """The files that may be the original: near the tuned model, here, or where it was."""
        folder = tuned.parent
        paths = [folder / self.relative_path, folder / Path(self.relative_path).name, Path(self.path)]
        with suppress(OSError):
            paths.append(Path(os.fsdecode(self._reminder.read_bytes())))
        # Unlike Path.is_file, this takes a folder that may not be entered, or a damaged name, for no file.
        found = dict.fromkeys(x.parent.resolve() / x.name for x in filter(os.path.isfile, paths))
        return [path for path in found if not path.samefile(tuned)]

    @property
    def _reminder(self) -> Path:
        return cache_root() / "originals" / hashlib.sha256(self.digest.encode()).hexdigest()[:32]

    def is_in(self, path: Path) -> bool:
        try:
            return read_onnx(path)[1] == self.digest
        except InputError:
            return False


def _public_route(original: Path, folder: Path) -> str:
    """From `folder` to `original`, or only its name if the route would spell out where the project is."""
    fork, home = Path(os.path.commonpath([original.parent, folder])), Path.home().resolve()
    in_project = fork.is_relative_to(Path.cwd()) and fork.name and fork not in home.parents
    return os.path.relpath(original, folder) if in_project or fork == original.parent else original.name
