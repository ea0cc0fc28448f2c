"""Backends that go wrong on purpose."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from npubench.backends.base import Artifact, Backend, Inspection, Inspector, Options, Session
from npubench.errors import InputError, UnavailableError, UnsupportedError

NAMES = ["fake-a", "fake-b", "fake-c", "fake-d", "fake-e", "fake-f"]
BACKENDS = dict.fromkeys(NAMES, "support.fakes:Doubler") | {"checker": "support.fakes:Checker"}


def die(host):
    os.kill(os.getpid(), signal.SIGKILL)


def surroundings(host):
    return Path.cwd(), os.environ.get("COLOUR")


class FakeOptions(Options):
    fault: str = ""
    bias: float = 0.0
    pid_file: str = ""
    #: Each inference adds a line to this file.
    diary: str = ""
    seconds: float = 0.0
    table: Path | None = None


class _Session(Session):
    def __init__(self, options):
        self.options, self.calls = options, 0
        self.decodes = frozenset("x" if options.fault == "decodes" else "")

    def input(self, feeds):
        if not self.decodes:
            return feeds["x"]
        assert bytes(feeds["x"][1:4]) == b"PNG"
        return np.full((1, 3, 8, 8), 0.5, np.float32)

    def run(self, feeds):
        self.calls += 1
        start = time.time()
        time.sleep(self.options.seconds)
        if self.options.diary:
            with Path(self.options.diary).open("a") as diary:
                diary.write(f"{os.getpid()} {start} {time.time()}\n")
        if self.options.fault == "crash":
            os.write(2, b"layer Foo does not exist\n")
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.options.fault == "raise":
            raise KeyError("blob")
        os.write(1, b"native chatter\n")
        y = self.input(feeds) * 2 + feeds.get("state", 0) + np.float32(self.options.bias)
        if self.options.fault == "flaky" and self.calls % 3 == 0:
            y = y + 1
        if self.options.fault == "transposed":
            y = y.T
        return {"y": y, "next": y} if "state" in feeds else {"y": y}

    def stage_ms(self):
        return {"decode": 1.0, "execute": 2.0} if self.decodes else {}

    def close(self):
        pass


class _Inspector(Inspector):
    def __init__(self, options):
        self.session = _Session(options)

    def run(self, feeds):
        overflows = {"double": 2} if self.session.options.fault == "overflow" else {}
        return Inspection({"x": self.session.input(feeds)}, overflows)


class Doubler(Backend):
    """Computes `y = 2 * x`, plus `state` if there is one, whatever the model."""

    name = "fake"
    options_type = FakeOptions
    latency_kind = "simulator"
    calibrates = True
    hides_overflow = True

    def probe(self):
        if self.options.fault == "absent":
            raise UnavailableError("Install the driver.")
        return {"device": "fake"}

    def compile(self, model, calibration, folder):
        (folder / "model").write_bytes(bytes(len(list(calibration))))
        if self.options.fault == "unsupported":
            raise UnsupportedError("The node double cannot run.")
        if self.options.fault == "refuse":
            raise InputError("The table is empty.")
        if self.options.fault == "hang":
            converter = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
            if self.options.pid_file:
                Path(self.options.pid_file).write_text(f"{os.getpid()} {converter.pid}\n")
            time.sleep(60)
        return Artifact(folder, ("model",))

    def load(self, artifact):
        return _Session(self.options)

    def inspect(self, artifact, taps=()):
        return _Inspector(self.options)


class Checker(Doubler):
    """Does not calibrate, but checks its conversion on the first sample, and takes 200 MB to do so."""

    latency_kind = "measured"
    calibrates = hides_overflow = False

    def compile(self, model, calibration, folder):
        if next(iter(calibration)).feeds["x"].min() < 0:
            raise UnsupportedError("The conversion is wrong for negative inputs.")
        np.ones(25_000_000)
        (folder / "model").touch()
        return Artifact(folder, ("model",))
