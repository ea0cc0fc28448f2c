"""Someone else's family of backends. `Acme` uses only what the manual of 0.2.0 shows."""

import os
import shutil
from contextlib import contextmanager

import numpy as np
import onnxruntime
import pytest

from npubench.backends import registry
from npubench.backends.base import Artifact, Backend, Options, Session
from npubench.errors import UnsupportedError
from npubench.models.serde import to_proto


@contextmanager
def installed(folder, backends):
    """Register `backends`, each a name with its `MODULE:CLASS`, as installing a package would."""
    record = folder / f"{next(iter(backends)).replace('-', '_')}-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {next(iter(backends))}\nVersion: 1\n")
    lines = [f"{name} = {location}" for name, location in backends.items()]
    (record / "entry_points.txt").write_text("\n".join(["[npubench.backends]", *lines]))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        registry.backend_locations.cache_clear()
        yield folder
    registry.backend_locations.cache_clear()


class AcmeOptions(Options):
    chip: str = "A1"


class AcmeSession(Session):
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)

    def run(self, feeds):
        names = [output.name for output in self.session.get_outputs()]
        values = self.session.run(names, dict(feeds))
        return {name: x.astype(np.float16).astype(x.dtype) for name, x in zip(names, values, strict=True)}

    def close(self):
        del self.session


class Acme(Backend[AcmeOptions]):
    """A simulator of a chip that gives its outputs in fp16."""

    name = "acme"
    options_type = AcmeOptions
    latency_kind = "simulator"

    def probe(self):
        return {"device": f"Acme {self.options.chip} (simulated)"}

    def compile(self, model, calibration, folder):
        for node in model.graph.nodes:
            if node.domain:
                raise UnsupportedError(f"Node {node.name} is a custom operator.")
        (folder / "model.onnx").write_bytes(to_proto(model.graph).SerializeToString())
        return Artifact(folder, ("model.onnx",), {"built_by": self.name})

    def adapt(self, sibling, folder):
        shutil.copytree(sibling.folder, folder, dirs_exist_ok=True)
        return Artifact(folder, sibling.files, sibling.facts)

    def load(self, artifact):
        return AcmeSession(artifact.folder / "model.onnx")


class AcmeBoard(Acme):
    """Finds the real chip where ACME_BOARD is set."""

    name = "acme-board"

    def probe(self):
        if "ACME_BOARD" not in os.environ:
            self.hides_overflow = True
            return super().probe()
        self.latency_kind = "measured"
        return {"device": "Acme", "threads": self.threads}


class AcmeInt8(Acme):
    name = "acme-int8"
    artifact_format = "int8"


ACME = {kind.name: f"{__name__}:{kind.__name__}" for kind in (Acme, AcmeBoard, AcmeInt8)}
