"""Each feature beside a baseline, whole process, on the models that have no target.

python benchmarks/features.py FIXTURES FEATURE ... [--only MODEL ...] [--skip MODEL ...]

"Cold" starts from an empty cache, and "warm" is the same command again; the costly features, which keep no
cache, run once. The ratio is of the cold time to the baseline's, and MB is the largest process's peak.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from measuring import BENCH, parser, script, unseen_models, whole_process

_API = "import sys, npubench; npubench.run(sys.argv[1], calib=sys.argv[2], backend='noe', out='out')"
_TEST = """
def test_model(npu_workload):
    npu_workload({!r}, calib={!r}, backend="noe", out="out")
"""
_SUITE = """
workloads = [{{model = {!r}, calib = {!r}}}]
backends = ["noe", "ascend"]
"""
_READ_JSON = "import json; json.load(open('saved/result.json'))"


@dataclass(frozen=True)
class Timing:
    baseline: str
    command: list
    again: bool = True
    exit_codes: tuple[int, ...] = (0,)


@dataclass
class Jobs:
    """What each feature runs on one model. What a feature starts from is made first, untimed."""

    model: Path
    data: Path
    folder: Path
    _baselines: dict = field(default_factory=dict)

    def run(self, backend):
        return Timing("plain run", self._bench("run", "--backend", backend, "--out=out"))

    def python(self):
        return Timing("plain run", [sys.executable, "-c", _API, self.model, self.data])

    def pytest(self):
        (self.folder / "test_model.py").write_text(_TEST.format(str(self.model), str(self.data)))
        # A model that int8 breaks fails its test, which takes as long as passing.
        return Timing("plain run", [sys.executable, "-m", "pytest", "test_model.py"], exit_codes=(0, 1))

    def suite(self):
        (self.folder / "suite.toml").write_text(_SUITE.format(str(self.model), str(self.data)))
        return Timing("plain run", [*BENCH, "run", "suite.toml", "--out=out"])

    def quantize(self):
        return Timing("quantize_static", self._bench("quantize"), again=False)

    def analyze(self, *flags):
        return Timing("quantize_static", self._bench("analyze", *flags), again=False)

    def tune(self):
        return Timing("quantize_static", self._bench("tune"), again=False)

    def compare(self):
        outputs = self._saved / "outputs" / "noe.npz"
        return Timing(
            "plain run", self._bench("compare", "--backend=noe", "--input", self.data, "--outputs", outputs)
        )

    def estimate(self):
        return Timing("plain run", [*BENCH, "estimate", self._static, "--device=CixP1"])

    def refit(self):
        (self.folder / "timings.csv").write_text(f"model,ms\n{self._static},10\n")
        return Timing(
            "plain run", [*BENCH, "refit", "timings.csv", "--device=Ascend310P3", "--out=board.json"]
        )

    def gate(self):
        return Timing("json.load", [*BENCH, "gate", self._saved, "--baseline", self._saved])

    def report(self):
        return Timing("json.load", [*BENCH, "report", self._saved, "--format=all"])

    def ab(self):
        command = self._bench("ab", self.model, "--time-budget=8")
        return Timing("plain run", command, again=False, exit_codes=(0, 1, 3))

    def atc(self):
        shapes = ";".join(f"{name}:{','.join(map(str, shape))}" for name, shape in self._shapes.items())
        flags = f"--model={self.model}", f"--input_shape={shapes}", "--soc_version=Ascend310P3"
        return Timing("plain run", [*BENCH, "atc", *flags, "--framework=5", "--output=model"])

    def msame(self):
        return Timing("plain run", [*BENCH, "msame", "--model", self._om, "--loop=8", "--output=results"])

    def acl(self):
        return self._program(self._om)

    def libnoe(self):
        whole_process(self._bench("quantize", "--out=int8"), self.folder)
        return self._program(next(self.folder.glob("int8/*.cix")))

    def baseline(self, name):
        if name not in self._baselines:
            command = {
                "plain run": [*script("peer_plain_run"), self.model, self.data],
                "quantize_static": [
                    *script("peer_quantize_static"),
                    *(self.model, self.data, "int8.onnx", next(iter(self._shapes))),
                ],
                "json.load": [sys.executable, "-c", _READ_JSON],
            }[name]
            self._baselines[name] = whole_process(command, self.folder)
        return self._baselines[name]

    def _bench(self, command, *arguments):
        return [*BENCH, command, self.model, *arguments, "--calib", self.data]

    def _program(self, built):
        program = script("vendor_program")[1]
        return Timing("plain run", [*BENCH, "exec", program, built, self.data, *self._shapes])

    @cached_property
    def _shapes(self):
        return json.loads((self._saved / "result.json").read_text())["workloads"][0]["inputs"]

    @cached_property
    def _static(self):
        """A TARGET with its shapes fixed, for the commands that take no data."""
        shapes = "".join(f"{json.dumps(name)} = {shape}\n" for name, shape in self._shapes.items())
        (self.folder / "static.toml").write_text(f"model = {str(self.model)!r}\n[shape]\n{shapes}")
        return "static.toml"

    @cached_property
    def _saved(self):
        saved = self.folder / "saved"
        whole_process(
            self._bench("run", "--backend=noe", "--time-budget=0.1", "--save-outputs", "--out", saved)
        )
        return saved

    @cached_property
    def _om(self):
        whole_process(self.atc().command, self.folder)
        return self.folder / "model.om"


FEATURES = {
    **{f"run-{name}": (Jobs.run, name) for name in ("onnxruntime", "noe", "ascend", "ncnn-cpu")},
    "layers": (Jobs.analyze, "--no-effects", "--no-sweep"),
    "effects": (Jobs.analyze, "--no-sweep"),
    "analyze-ascend": (Jobs.analyze, "--backend=ascend"),
    **{
        name: (job,) for name, job in vars(Jobs).items() if name[0] != "_" and name not in ("run", "baseline")
    },
}


def check_second_run(out):
    """Ends the benchmark if a backend failed, or compiled again."""
    for row in json.loads((out / "result.json").read_text())["runs"]:
        if not row["cost"] or not row["cost"]["cached"]:
            raise SystemExit(
                f"The second run on {row['backend']} did not come from the cache: {row['message']}"
            )


def measure(feature, name, jobs):
    job, *arguments = FEATURES[feature]
    timing = job(jobs, *arguments)
    base, base_mb = jobs.baseline(timing.baseline)
    for leftover in ("cache", "out"):
        shutil.rmtree(jobs.folder / leftover, ignore_errors=True)
    cold, mb = whole_process(timing.command, jobs.folder, timing.exit_codes)
    warm = (
        f"{whole_process(timing.command, jobs.folder, timing.exit_codes)[0]:6.2f} s" if timing.again else ""
    )
    if job in (Jobs.run, Jobs.python, Jobs.pytest, Jobs.suite):
        check_second_run(jobs.folder / "out")
    print(
        f"{feature:16}{name:14}{cold:6.2f} s{warm:>9}{mb:6.0f} MB{cold / base:7.2f}x  "
        f"{base:6.2f} s{base_mb:6.0f} MB  {timing.baseline}",
        flush=True,
    )


def main():
    arguments = parser(__doc__)
    arguments.add_argument("features", nargs="+", choices=FEATURES)
    arguments.add_argument("--only", nargs="+", metavar="MODEL")
    arguments.add_argument("--skip", nargs="+", metavar="MODEL", default=())
    options = arguments.parse_args()
    print(f"{'':30}{'cold':>8}{'warm':>9}{'peak':>9}{'ratio':>8}{'baseline':>10}")
    with unseen_models(options.fixtures, options.only, options.skip) as models:
        for name, model, data in models:
            with tempfile.TemporaryDirectory() as folder:
                jobs = Jobs(model, data, Path(folder))
                for feature in options.features:
                    measure(feature, name, jobs)


if __name__ == "__main__":
    main()
