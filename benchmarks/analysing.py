"""`bench analyze` on ResNet-18 with 64 samples beside ONNX Runtime's tools, whole process; and its growth
with a network's depth.

python benchmarks/analysing.py FIXTURES [--only layers|effects|depth]

Both sides start from the float model, so both times include quantizing. qdq_loss_debug needs about 7 GB.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import BENCH, parser, processes_in_turn, whole_process

HERE = Path(__file__).resolve().parent
DEPTHS = (100, 200, 400, 800)


def beside_peer(peer, jobs, fixtures, repeats):
    model, data = fixtures / "resnet18.onnx", fixtures / "calib64.npy"
    script = [
        sys.executable,
        HERE / f"peer_{peer}.py",
        model,
        data,
        *["int8.onnx"] * (peer == "quantize_static"),
    ]
    ours = [[*BENCH, "analyze", model, "--backend", "noe", "--calib", data, *flags] for flags in jobs]
    figures = processes_in_turn([script, *ours], repeats)
    names = [peer, *(" ".join(["bench analyze", *flags]) for flags in jobs)]
    for name, (seconds, mb) in zip(names, figures, strict=True):
        print(f"{name:40}{seconds:7.2f} s{mb:6.0f} MB{seconds / figures[0][0]:7.2f}x", flush=True)


def layers(fixtures, repeats):
    beside_peer("qdq_loss_debug", [["--no-effects", "--no-sweep"]], fixtures, repeats)


def effects(fixtures, repeats):
    beside_peer("quantize_static", [["--no-sweep"], []], fixtures, repeats)


def write_chain(path, depth):
    import onnx

    from npubench.models.builder import GraphBuilder
    from npubench.models.serde import infer_specs, to_proto

    random, builder = np.random.default_rng(0), GraphBuilder()
    x = builder.input("input", (1, 16, 16, 16))
    for _ in range(depth):
        rotation = np.linalg.qr(random.normal(size=(16, 16)))[0].astype(np.float32)
        x = builder.add("Conv", x, rotation[..., None, None])
    onnx.save(to_proto(infer_specs(builder.finish([x]))), path)


def depth(fixtures, repeats):
    with tempfile.TemporaryDirectory() as folder:
        model, data = Path(folder, "chain.onnx"), Path(folder, "samples.npy")
        np.save(data, np.random.default_rng(0).normal(size=(16, 16, 16, 16)).astype(np.float32))
        for count in DEPTHS:
            write_chain(model, count)
            seconds, _ = whole_process([*BENCH, "analyze", model, "--calib", data, "--no-sweep"])
            print(f"{count:4} layers{seconds:7.2f} s{1e3 * seconds / count:7.1f} ms a layer", flush=True)


if __name__ == "__main__":
    measurements = {function.__name__: function for function in (layers, effects, depth)}
    arguments = parser(__doc__)
    arguments.add_argument("--repeats", type=int, default=3)
    arguments.add_argument("--only", choices=measurements)
    options = arguments.parse_args()
    for name, measure in measurements.items():
        if options.only in (None, name):
            measure(options.fixtures.resolve(), options.repeats)
