"""benchncnn's output, as users paste or save it."""

import re

from npubench.errors import InputError
from npubench.quant.cost.ncnn.benchmarks import BenchncnnRun

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_SETTING = re.compile(r"\b(loop_count|num_threads|powersave|gpu_device)\s*=\s*(-?\d{1,9})\b")
_TIMING = re.compile(r"(?<![\w.-])([\w.-]+)\s+min\s*=\s*(\S+)\s+max\s*=")
# The value of `powersave` that keeps a run on the little cores.
_LITTLE_CORES = 1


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
