"""How each built-in model and its data are made."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from npubench.models.graph import Graph
from npubench.models.serde import infer_specs, to_proto
from npubench.models.zoo.clips import write_clips, write_faces
from npubench.models.zoo.mobilenet import mobilenetv2, mobilenetv3
from npubench.models.zoo.resnet import RESNET18, RESNET50, resnet
from npubench.models.zoo.rvm import RVM_RESNET50, RVM_SMALL, rvm
from npubench.models.zoo.stargan import stargan
from npubench.models.zoo.weights import SeededWeights, StoredWeights, download_weights

MATTING_WEIGHTS = Path(__file__).with_name("matting.npz")

GRAPHS: dict[str, Callable[[], Graph]] = {
    "matting": lambda: rvm(RVM_SMALL, StoredWeights(np.load(MATTING_WEIGHTS))),
    "rvm-resnet50": lambda: rvm(RVM_RESNET50, SeededWeights()),
    "stargan": lambda: stargan(SeededWeights()),
    "resnet18": lambda: resnet(RESNET18, download_weights("timm/resnet18.a1_in1k")),
    "resnet50": lambda: resnet(RESNET50, download_weights("timm/resnet50.a1_in1k")),
    "mobilenetv2": lambda: mobilenetv2(download_weights("timm/mobilenetv2_100.ra_in1k")),
    "mobilenetv3": lambda: mobilenetv3(download_weights("timm/mobilenetv3_large_100.ra_in1k")),
}

DATA_WRITERS: dict[str, Callable[[Path], None]] = {
    "matting": partial(write_clips, size=RVM_SMALL.size, length=8),
    "rvm-resnet50": partial(write_clips, size=RVM_RESNET50.size, length=3),
    "stargan": write_faces,
}


def write_model(name: str, path: Path) -> None:
    """Build a built-in model, and save it as ONNX."""
    path.write_bytes(to_proto(infer_specs(GRAPHS[name]())).SerializeToString())
