"""Fitting a board's CPU or GPU to benchncnn's output."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean, median

from npubench.errors import InputError
from npubench.findings import name_some
from npubench.quant.cost.evidence import BoardFit, Fitted, refit_device
from npubench.quant.cost.fitting import Timing
from npubench.quant.cost.ncnn.benchmarks import (
    BenchncnnRun,
    benchmark_works,
    is_usable,
    run_timings,
    timed_by,
)
from npubench.quant.cost.ncnn.benchncnn import parse_runs
from npubench.quant.cost.ncnn.device import NcnnDevice

# A GPU that fails answers at once. No model that ran is this many times as far ahead of its estimate as
# the others are.
_TOO_FAST = 30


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
    return refit_device(
        timed_by(base, runs).model_copy(update={"name": name, "source": source}), timings
    ), timings
