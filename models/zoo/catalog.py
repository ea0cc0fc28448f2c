"""The built-in workloads. Nothing heavy is imported until one of them has to be made."""

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from npubench.checksums import checksums
from npubench.files import cache_root
from npubench.locks import lock_folder
from npubench.storage import CACHE_REMEDY, writing_to

DEFAULT = "matting"


@dataclass(frozen=True)
class BuiltIn:
    """A built-in workload. `settings` holds further keys of a workload file. Its data is made up."""

    name: str
    summary: str
    trained: bool
    settings: dict[str, Any]
    has_data: bool = True
    has_labels: bool = False

    def model_path(self) -> Path:
        return _cached(f"{self.name}.onnx", self._write_model)

    def data_path(self, role: Literal["input", "calib"]) -> Path | None:
        """A folder of images, or None for random data."""
        return self._data_folder() / role if self.has_data else None

    def labels_path(self) -> Path | None:
        """The labels of the default `input` data."""
        return self._data_folder() / "mattes.npy" if self.has_labels else None

    def _data_folder(self) -> Path:
        return _cached(self.name, self._write_data)

    def _write_model(self, path: Path) -> None:
        from npubench.models.zoo.recipes import write_model

        write_model(self.name, path)

    def _write_data(self, folder: Path) -> None:
        from npubench.models.zoo.recipes import DATA_WRITERS

        DATA_WRITERS[self.name](folder)


_MATTING = {
    "state": {f"in{level}": f"out{level + 1}" for level in range(1, 5)},
    "task": {"kind": "matting", "output": "out1", "foreground": "out0"},
    "preprocess": {"resize": "stretch"},
}
_STARGAN = {
    "task": {"kind": "picture", "output": "output", "value_range": [-1.0, 1.0]},
    "preprocess": {"resize": "crop", "crop_fraction": 1.0, "mean": [0.5] * 3, "std": [0.5] * 3},
    # Blond and young.
    "pin": {"attributes": [0.0, 1.0, 0.0, 0.0, 1.0]},
}


def _classifier(name: str, title: str, crop_fraction: float) -> BuiltIn:
    preprocess = {
        "resize": "crop",
        "crop_fraction": crop_fraction,
        "interpolation": "bicubic",
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    }
    settings = {"task": {"kind": "classification", "output": "logits"}, "preprocess": preprocess}
    return BuiltIn(name, f"{title} for ImageNet, 224x224 (downloaded)", True, settings, has_data=False)


BUILT_INS = {
    built_in.name: built_in
    for built_in in (
        BuiltIn(DEFAULT, "Small recurrent video matting, 128x128", True, _MATTING, has_labels=True),
        BuiltIn("rvm-resnet50", "Robust Video Matting on ResNet-50, 512x512", False, _MATTING),
        BuiltIn("stargan", "StarGAN's generator, 128x128", False, _STARGAN),
        _classifier("resnet18", "ResNet-18", 0.95),
        _classifier("resnet50", "ResNet-50", 0.95),
        _classifier("mobilenetv2", "MobileNetV2", 0.875),
        _classifier("mobilenetv3", "MobileNetV3-Large", 0.875),
    )
}


def _cached(name: str, write: Callable[[Path], None]) -> Path:
    """Made again if it is missing or damaged."""
    path = cache_root() / "zoo" / _edition() / name
    if not _is_whole(path):
        with writing_to(cache_root(), CACHE_REMEDY):
            path.parent.mkdir(parents=True, exist_ok=True)
            with ExitStack() as held, TemporaryDirectory(dir=path.parent) as scratch:
                lock_folder(path.parent, held, wait=True)
                if not _is_whole(path):
                    new = Path(scratch, name)
                    write(new)
                    _checksum_file(path).write_text(json.dumps(checksums(new)))
                    with suppress(FileNotFoundError):
                        path.rename(Path(scratch, ".damaged"))
                    new.rename(path)
    return path


def _is_whole(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return bool(json.loads(_checksum_file(path).read_bytes()) == checksums(path))
    return False


def _checksum_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.checksums")


@cache
def _edition() -> str:
    """Changes with the zoo's code and weights, so that an upgrade never reads what an older version made."""
    sources = sorted(path for path in Path(__file__).parent.iterdir() if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
