"""How a command's time and memory grow with a graph's nodes, or with the number of 1080p frames.

python benchmarks/growth.py nodes|samples [--only COMMAND ...]

The large input is five times the small one, so time should grow at most fivefold, and with samples memory
should not grow. The frames are JPEG files, which a 360p filter reads.
"""

import argparse
import tempfile
from pathlib import Path

from measuring import BENCH, made_models, whole_process
from PIL import Image

COMMANDS = {
    "run-noe": ("run", "--backend=noe", "--time-budget=0.1"),
    "run-ascend": ("run", "--backend=ascend", "--time-budget=0.1"),
    "run-ncnn-cpu": ("run", "--backend=ncnn-cpu", "--time-budget=0.1"),
    "quantize": ("quantize",),
    "layers": ("analyze", "--no-effects", "--no-sweep"),
    "analyze": ("analyze",),
    "analyze-ascend": ("analyze", "--backend=ascend"),
    "tune": ("tune",),
}


def compare(only, workloads):
    """`workloads` maps a heading to a model and its data."""
    print(f"{'':16}" + "".join(f"{heading:>19}" for heading in workloads) + f"{'time':>8}{'memory':>8}")
    for name in only:
        small, large = (
            whole_process([*BENCH, *COMMANDS[name], model, "--input", data])
            for model, data in workloads.values()
        )
        figures = "".join(f"{seconds:9.2f} s {mb:4.0f} MB" for seconds, mb in (small, large))
        print(f"{name:16}{figures}{large[0] / small[0]:7.2f}x{large[1] / small[1]:7.2f}x", flush=True)


def nodes(only):
    with made_models(["chain1000", "chain5000"]) as models:
        compare(only, {name: (model, data) for name, model, data in models})


def samples(only):
    with made_models(["360p"]) as ((_, model, _),), tempfile.TemporaryDirectory() as scratch:
        frame = Path(scratch, "frame.jpg")
        Image.effect_mandelbrot((1920, 1080), (-2, -1, 1, 1), 30).convert("RGB").save(frame)
        workloads = {}
        for count in (20, 100):
            folder = Path(scratch, str(count))
            folder.mkdir()
            for index in range(count):
                (folder / f"{index}.jpg").hardlink_to(frame)
            workloads[f"{count} frames"] = model, folder
        compare(only, workloads)


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    arguments.add_argument("axis", choices=("nodes", "samples"))
    arguments.add_argument("--only", nargs="+", choices=COMMANDS, default=COMMANDS)
    options = arguments.parse_args()
    (nodes if options.axis == "nodes" else samples)(options.only)
