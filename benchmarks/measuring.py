"""What the benchmarks share: the fixture files, and ways to compare two things on a machine that drifts."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

CLASSIFIERS = ("resnet18", "mobilenetv2", "mobilenetv3")
RVM = Path(__file__).resolve().parents[2] / "shared" / "data" / "models" / "rvm_mobilenetv3.onnx"
BENCH = [sys.executable, "-m", "npubench"]


def parser(description):
    arguments = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    arguments.add_argument("fixtures", type=Path, help="the folder that docs/benchmarks.md describes")
    return arguments


def models(fixtures):
    """Each model's name, file and calibration data. The last ones are optional."""
    found = [(name, fixtures / f"{name}.onnx", fixtures / "calib64.npy") for name in CLASSIFIERS]
    found.append(("rvm", RVM, fixtures / "rvm_in.npz"))
    others = sorted(path for path in fixtures.glob("*.onnx") if path.stem not in CLASSIFIERS)
    return found + [
        (path.stem, path, data) for path in others for data in fixtures.glob(f"{path.stem}.np[yz]")
    ]


def interleaved(functions, seconds, burst=0.1):
    """The median milliseconds of each function, and of its ratio to the first, over alternating bursts."""
    rounds, deadline = [], perf_counter() + seconds
    while len(rounds) < 3 or perf_counter() < deadline:
        rounds.append([_burst(function, burst) for function in functions])
    return [
        (
            statistics.median(times[index] for times in rounds),
            statistics.median(times[index] / times[0] for times in rounds),
        )
        for index in range(len(functions))
    ]


def _burst(function, seconds):
    function()
    times, deadline = [], perf_counter() + seconds
    while not times or perf_counter() < deadline:
        start = perf_counter()
        function()
        times.append((perf_counter() - start) * 1e3)
    return statistics.median(times)


def whole_process(command):
    """Seconds and peak MB of a command, run with a cold cache in a scratch folder."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        start = perf_counter()
        environment = os.environ | {"NPUBENCH_CACHE_DIR": f"{folder}/cache"}
        child = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = perf_counter() - start, status
        if status:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read().decode()}")
    return seconds, usage.ru_maxrss / 1024


def processes_in_turn(commands, repeats):
    """The median seconds and MB of each command."""
    rounds = [[whole_process(command) for command in commands] for _ in range(repeats)]
    return [tuple(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
