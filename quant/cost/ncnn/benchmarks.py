"""benchncnn: the models that it times, its output as users paste or save it, and a board fitted to that."""

import csv
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from npubench.errors import InputError
from npubench.findings import name_some
from npubench.quant.cost.evidence import BoardFit, Fitted, refit_device
from npubench.quant.cost.fitting import Timing
from npubench.quant.cost.ncnn.device import NcnnDevice
from npubench.quant.cost.ncnn.layers import NcnnWork
from npubench.quant.cost.ncnn.timing import NcnnDemand, demand
from npubench.quant.targets.ncnn.masks import NcnnFlags

#: One row for each layer. An empty cell has the default of `NcnnWork`.
TABLE = Path(__file__).with_name("benchmarks.csv")

# Models with one backbone, by the start of their names. Any other model is a family of its own.
_FAMILIES = {
    "squeezenet": ("squeezenet",),
    "mobilenet": ("mobilenet",),
    "shufflenet": ("shufflenet", "nanodet", "yolo-fastestv2", "FastestDet"),
    "mnasnet": ("mnasnet", "proxylessnasnet"),
    "efficientnet": ("efficientnet",),
    "resnet": ("resnet",),
}
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_SETTING = re.compile(r"\b(loop_count|num_threads|powersave|gpu_device)\s*=\s*(-?\d{1,9})\b")
_TIMING = re.compile(r"(?<![\w.-])([\w.-]+)\s+min\s*=\s*(\S+)\s+max\s*=")
# The value of `powersave` that keeps a run on the little cores.
_LITTLE_CORES = 1
# A GPU that fails answers at once. No model that ran is this many times as far ahead of its estimate as
# the others are.
_TOO_FAST = 30


class BenchncnnRun(NamedTuple):
    """One run of benchncnn, with the shortest time of each model."""

    threads: int
    gpu: bool
    ms: Mapping[str, float]


@cache
def benchmark_works() -> Mapping[str, Sequence[NcnnWork]]:
    """The layers of each of benchncnn's built-in models."""
    works, adapter = defaultdict(list), TypeAdapter(NcnnWork)
    with TABLE.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            model = row.pop("model")
            works[model].append(adapter.validate_python({key: cell for key, cell in row.items() if cell}))
    return dict(works)


def run_timings(
    runs: Sequence[BenchncnnRun], device: NcnnDevice, works: Mapping[str, Sequence[NcnnWork]]
) -> list[Timing]:
    """The usable timings in benchncnn's runs, ready to fit."""
    return [
        Timing(
            name if device.is_gpu else f"{name} (threads: {run.threads})",
            _family(name),
            ms,
            *_by_operator(works[name], demand(works[name], device, run.threads, NcnnFlags())),
            # A GPU's governor can leave it at its idle clock for all of a model's loops.
            may_be_throttled=run.gpu,
        )
        for run in runs
        for name, ms in run.ms.items()
        if is_usable(name, run.gpu)
    ]


def is_usable(model: str, gpu: bool) -> bool:
    """Whether a model's timing can be fitted.

    Until 2026 a GPU's run left int8 models to the CPU, and the output does not give the release.
    """
    return model in benchmark_works() and not (gpu and model.endswith("_int8"))


def timed_by(device: NcnnDevice, runs: Sequence[BenchncnnRun]) -> NcnnDevice:
    """The device, with a record of what the runs cover."""
    int8 = any(name.endswith("_int8") and is_usable(name, run.gpu) for run in runs for name in run.ms)
    return device.model_copy(
        update={"timed_threads": sorted({run.threads for run in runs}), "timed_int8": int8}
    )


def _family(model: str) -> str:
    found = (family for family, starts in _FAMILIES.items() if model.startswith(starts))
    return next(found, model.removesuffix("_int8"))


def _by_operator(works: Sequence[NcnnWork], asked: NcnnDemand) -> tuple[NcnnDemand, list[NcnnWork]]:
    """Times add up, so the fit needs only one row for each operator."""
    names, firsts, places = np.unique([work.op for work in works], return_index=True, return_inverse=True)
    member = (places == np.arange(len(names))[:, None]).astype(np.int64)
    counts, host_ms, ddr_bytes = (member @ each for each in (asked.counts, asked.host_ms, asked.ddr_bytes))
    macs = member @ [work.macs for work in works]
    totals = [NcnnWork(name, macs=count) for name, count in zip(names.tolist(), macs.tolist(), strict=True)]
    return NcnnDemand(counts, asked.cores[firsts], asked.crowded[firsts], host_ms, ddr_bytes), totals


def parse_runs(text: str, origin: str) -> tuple[list[BenchncnnRun], int]:
    """The runs, and how many more were on the little cores. Other lines are passed over."""
    found: list[tuple[dict[str, int], dict[str, float]]] = []
    for number, line in enumerate(_COLOUR.sub("", text).splitlines(), 1):
        if setting := _SETTING.search(line):
            if not found or found[-1][1] or setting[1] in found[-1][0]:
                found.append(({}, {}))
            found[-1][0][setting[1]] = int(setting[2])
        elif timing := _TIMING.search(line):
            settings, times = found[-1] if found else ({}, {})
            if settings.get("num_threads", 0) < 1 or timing[1] in times:
                raise InputError(
                    f"{origin}, line {number}: this run lacks the lines that benchncnn starts with, such as "
                    "`num_threads = 4`. Give its whole output."
                )
            times[timing[1]] = _milliseconds(timing[2], f"{origin}, line {number}")
    timed = [(settings, times) for settings, times in found if times]
    if not timed:
        raise InputError(
            f"{origin} has no line of benchncnn's, such as `squeezenet  min = 8.52  max = 8.53`. It prints "
            "them to standard error, so save them with `./benchncnn > FILE 2>&1`."
        )
    runs = [
        BenchncnnRun(settings["num_threads"], settings.get("gpu_device", -1) != -1, times)
        for settings, times in timed
        if settings.get("powersave") != _LITTLE_CORES
    ]
    return runs, len(timed) - len(runs)


def _milliseconds(text: str, origin: str) -> float:
    if not re.fullmatch(r"\d{1,9}([.,]\d+)?", text):
        raise InputError(f"{origin}: min must be a number of milliseconds, not {text!r}.")
    return float(text.replace(",", "."))


def refit_board(base: NcnnDevice, logs: Mapping[str, str], board: str, big_cores: int | None) -> BoardFit:
    """Fit `base` to benchncnn's logs, by file name. For a GPU, the runs on the CPU fit its host first."""
    runs, notes = _read_runs(logs)
    on_cpu, on_gpu = ([run for run in runs if run.gpu == gpu] for gpu in (False, True))
    if not (on_gpu if base.is_gpu else on_cpu):
        unit, other = ("GPU", "CPU") if base.is_gpu else ("CPU", "GPU")
        advice = f"Start from a device whose name ends in -{other}." if runs else " ".join(notes)
        raise InputError(f"{base.name} is a {unit}, but no run on a {unit} can be fitted. {advice}")
    cpu = base.host or base
    if big_cores is None:
        big_cores = max(cpu.big_cores, _fastest_count(on_cpu))
        notes.append(f"The board is taken to have {big_cores} big cores. If it has not, give --big-cores.")
    cpu = cpu.model_copy(update={"big_cores": big_cores})
    if not base.is_gpu:
        if on_gpu:
            notes.append(
                "Runs on the GPU were left out. To fit both, start from a device such as RK3588-GPU."
            )
        return BoardFit(*_refit(cpu, f"{board}-CPU", on_cpu), notes)
    if on_cpu:
        cpu = _refit(cpu, f"{board}-CPU", on_cpu)[0].device
    else:
        notes.append(f"No run is on the CPU, so the file keeps {cpu.name} as the board's CPU.")
    gpu = base.model_copy(update={"host": cpu, "big_cores": big_cores})
    return BoardFit(*_refit(gpu, f"{board}-GPU", on_gpu), notes)


def _read_runs(logs: Mapping[str, str]) -> tuple[list[BenchncnnRun], list[str]]:
    parsed = [parse_runs(text, origin) for origin, text in logs.items()]
    runs, notes = [run for found, _ in parsed for run in found], []
    if any(little for _, little in parsed):
        notes.append("Runs on the little cores (powersave = 1) were left out.")
    if unknown := sorted({name for run in runs for name in run.ms} - benchmark_works().keys()):
        notes.append(
            f"Only benchncnn's built-in models can be fitted, so {name_some(unknown)} were left out."
        )
    usable = [run._replace(ms={x: ms for x, ms in run.ms.items() if is_usable(x, run.gpu)}) for run in runs]
    return [run for run in usable if run.ms], notes


def _fastest_count(runs: Sequence[BenchncnnRun]) -> int:
    """The thread count that did best on the models that every run timed."""
    shared = [name for name in benchmark_works() if all(run.ms.get(name) for run in runs)]
    if not (runs and shared):
        return 1
    return min(runs, key=lambda run: geometric_mean(run.ms[name] for name in shared)).threads


def _refit(
    base: NcnnDevice, name: str, runs: Sequence[BenchncnnRun]
) -> tuple[Fitted[NcnnDevice], list[Timing]]:
    timings = run_timings(runs, base, benchmark_works())
    ratios = [timing.ms / timing.demand.ms(base.parameters).sum() for timing in timings]
    if (least := min(ratios)) * _TOO_FAST <= median(ratios):
        fastest = timings[ratios.index(least)]
        raise InputError(
            f"{fastest.name} took {fastest.ms:g} ms, too little beside the other models to have run. "
            "Remove the lines of models that failed."
        )
    source = f"Refitted from {base.chip} to benchncnn's output."
    renamed = timed_by(base, runs).model_copy(update={"name": name, "source": source})
    return refit_device(renamed, timings), timings
