"""The large inputs that need no download, each as NAME.onnx beside NAME.npy.

python benchmarks/made_inputs.py FOLDER NAME ...

A NAME is resnet50, a frame size such as 1080p, or chainN for a graph of N nodes.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from npubench.models.builder import GraphBuilder
from npubench.models.serde import infer_specs, to_proto
from npubench.models.zoo.catalog import BUILT_INS

RANDOM = np.random.default_rng(0)


def conv(builder, x, inputs, outputs, side, stride=1, gain=1.0):
    weight = RANDOM.normal(0, gain / side / inputs**0.5, (outputs, inputs, side, side)).astype(np.float32)
    return builder.add("Conv", x, weight, pads=[side // 2] * 4, strides=[stride] * 2)


def chain(nodes):
    """Residual blocks of five nodes."""
    builder = GraphBuilder()
    x = builder.input("input", (1, 16, 16, 16))
    for _ in range(nodes // 5):
        inner = builder.add("Relu", conv(builder, x, 16, 16, 3))
        x = builder.add("Add", x, conv(builder, builder.add("Tanh", inner), 16, 16, 1, gain=0.1))
    return builder.finish([x]), RANDOM.normal(size=(8, 16, 16, 16))


def frame_filter(height):
    """A small network from a 16:9 frame to another of its size."""
    builder, width = GraphBuilder(), height * 16 // 9
    x = builder.input("input", (1, 3, height, width))
    for inputs, stride in ((3, 2), (16, 1)):
        x = builder.add("Relu", conv(builder, x, inputs, 16, 3, stride))
    x = builder.add("DepthToSpace", conv(builder, x, 16, 12, 1), blocksize=2)
    return builder.finish([builder.add("Sigmoid", x)]), smooth_images(4, height, width)


def smooth_images(count, height, width):
    coarse = RANDOM.integers(0, 256, (count, 27, 48, 3), np.uint8)
    images = [Image.fromarray(pixels).resize((width, height)) for pixels in coarse]
    return np.stack(images).transpose(0, 3, 1, 2) / np.float32(255)


def write(folder, name):
    model = folder / f"{name}.onnx"
    if name == "resnet50":
        model.symlink_to(BUILT_INS[name].model_path())
        samples = smooth_images(8, 224, 224)
    else:
        graph, samples = (
            frame_filter(int(name[:-1])) if name.endswith("p") else chain(int(name.removeprefix("chain")))
        )
        onnx.save(to_proto(infer_specs(graph)), model)
    np.save(model.with_suffix(".npy"), np.ascontiguousarray(samples, np.float32))


if __name__ == "__main__":
    for wanted in sys.argv[2:]:
        write(Path(sys.argv[1]), wanted)
