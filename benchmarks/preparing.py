"""CPU time and peak memory of loading a model and of reading data, at two sizes ten times apart.

Run `python benchmarks/preparing.py`. Time should grow about tenfold, and the data's memory not at all.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from npubench.bench.workload import prepare, resolve_workload

SIDE = 112


def write_chain(path: Path, nodes: int, opset: int) -> Path:
    """Blocks of five nodes. Below opset 13 each also has shape arithmetic, so every rewrite runs."""
    tail = (
        "s{0} = Shape(r{0}) t{1} = Reshape(r{0}, s{0})"
        if opset < 13
        else "s{0} = Identity(r{0}) t{1} = Neg(s{0})"
    )
    block = "c{0} = Conv(t{0}, w) n{0} = BatchNormalization(c{0}, v, v, v, v) r{0} = Tanh(n{0}) " + tail
    body = " ".join(block.format(index, index + 1) for index in range(nodes // 5))
    text = f"""<ir_version: 8, opset_import: ["" : {opset}]>
        g (float[N,3,{SIDE},{SIDE}] t0) => (float[] t{nodes // 5})
        <float[3,3,1,1] w = {{1, 0, 0, 0, 1, 0, 0, 0, 1}}, float[3] v = {{1, 1, 1}}> {{ {body} }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def write_data(folder: Path, kind: str, samples: int) -> Path:
    path = folder / f"{samples}.{kind}"
    pixels = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
    values = np.broadcast_to(pixels.transpose(2, 0, 1).astype(np.float32) // 128, (samples, 3, SIDE, SIDE))
    if kind == "npy":
        np.save(path, values)
    elif kind == "npz":
        np.savez_compressed(path, values)
    else:
        path.mkdir()
        for index in range(samples):
            Image.fromarray(pixels).save(path / f"{index}.jpg")
    return path


def measure(model: str, data: str | None = None) -> None:
    start = time.process_time()
    for _ in prepare(resolve_workload(model, input=data)).evaluation:
        pass
    # getrusage would give the parent's peak if that were higher.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    print(f"{time.process_time() - start:6.2f} s {peak:6.0f} MB")


def report(title: str, *files: Path) -> None:
    print(f"{title:24}", subprocess.check_output([sys.executable, __file__, *files], text=True), end="")


def main(folder: Path) -> None:
    for opset in (13, 11):
        for nodes in (500, 5000):
            report(f"opset {opset}, {nodes} nodes", write_chain(folder / "chain.onnx", nodes, opset))
    model = write_chain(folder / "small.onnx", 5, 13)
    for kind in ("npy", "npz", "pictures"):
        for samples in (64, 640):
            report(f"{kind}, {samples} samples", model, write_data(folder, kind, samples))


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
