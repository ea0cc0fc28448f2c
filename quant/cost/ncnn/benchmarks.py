"""The models that benchncnn times, as the work of their layers, and a device fitted to their timings."""

import csv
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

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
