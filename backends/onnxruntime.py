"""The float reference: ONNX Runtime on the CPU."""

from collections.abc import Mapping
from pathlib import Path

import onnxruntime

from npubench.backends.base import Artifact, Backend, Facts, Options, Session
from npubench.models.data.dataset import Dataset
from npubench.models.executor import Executor
from npubench.models.graph import Array, Tensors
from npubench.models.model import Model

_FILE = "model.onnx"


class _Session(Session):
    def __init__(self, path: Path, threads: int) -> None:
        self._executor = Executor(path, threads)

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        return self._executor.run(feeds)

    def close(self) -> None:
        del self._executor


class OnnxRuntimeBackend(Backend[Options]):
    name = "onnxruntime"
    options_type = Options
    latency_kind = "measured"

    def probe(self) -> Facts:
        return {"device": "CPU, float32", "onnxruntime": onnxruntime.__version__}

    def compile(self, model: Model, calibration: Dataset, folder: Path) -> Artifact:
        from npubench.models.serde import to_proto

        (folder / _FILE).write_bytes(to_proto(model.graph).SerializeToString())
        return Artifact(folder, (_FILE,))

    def load(self, artifact: Artifact) -> Session:
        return _Session(artifact.folder / _FILE, self.threads)
