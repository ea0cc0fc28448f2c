"""A tuned model's record of the float model that it came from."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from pydantic import BaseModel, ValidationError

from npubench.errors import InputError
from npubench.models.onnx_file import read_onnx

_KEY = "npubench.original"


class Origin(BaseModel):
    """`digest` covers the file and its side files. `pins` are the inputs that tuning turned into
    constants. `path` is absolute, so that a tuned model that is moved alone still finds its original."""

    path: str
    relative_path: str
    digest: str
    pins: dict[str, Any] = {}

    @classmethod
    def of(cls, original: Path, folder: Path, pins: dict[str, Any]) -> "Origin":
        """For a tuned model that will be saved in `folder`."""
        original = original.resolve()
        relative = os.path.relpath(original, folder.resolve())
        return cls(path=str(original), relative_path=relative, digest=read_onnx(original)[1], pins=pins)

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
        """The files that may be the original: where it was, or beside the tuned model."""
        folder = tuned.parent
        paths = (Path(self.path), folder / self.relative_path, folder / Path(self.relative_path).name)
        return [path for path in dict.fromkeys(paths) if path.is_file() and not path.samefile(tuned)]

    def is_in(self, path: Path) -> bool:
        try:
            return read_onnx(path)[1] == self.digest
        except InputError:
            return False
