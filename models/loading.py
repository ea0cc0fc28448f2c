"""Reading an ONNX file into a `Model`."""

from pathlib import Path

import onnx

from npubench.files import digest_file
from npubench.models.model import Model
from npubench.models.normalise import normalise
from npubench.models.serde import from_proto


def load_model(path: Path) -> Model:
    source = from_proto(onnx.load(path))
    operators = {node.op: node.name for node in reversed(source.nodes)}
    return Model(path.stem, path, digest_file(path), normalise(source), source.opset, operators)
