"""Fitting a device to a user's own timings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from npubench.bench.estimate.board_timings import BoardTiming, read_timings
from npubench.bench.estimate.estimating import cost_model
from npubench.bench.estimate.ncnn_refitting import refit_board
from npubench.bench.settings import BackendOptions
from npubench.bench.workload.target import resolve_workload
from npubench.errors import InputError, NpubenchError
from npubench.quant.cost.device import Device, Table, load_device
from npubench.quant.cost.evidence import Fitted, refit_device
from npubench.quant.cost.fitting import Timing
from npubench.quant.cost.ncnn.device import NcnnDevice, is_ncnn_device, load_ncnn_device
from npubench.reports.terminal.text import figure, notices, plain, table

# Further than this from the estimate, a timing is more likely to be in another unit than to be true.
_IMPLAUSIBLE = 100


def refit(
    device: str, sources: Sequence[str], options: BackendOptions, out: Path, big_cores: int | None = None
) -> None:
    base = _load(device)
    if out.suffix.lower() != ".json" or out.is_dir():
        raise InputError(f"--out names the device file to write, such as my-board.json, not {out}.")
    if out.exists():
        try:
            _load(out)
        except InputError:
            raise InputError(f"{out} exists and is not a device file. Give --out another name.") from None
    fitted: Fitted[Any]
    if isinstance(base, NcnnDevice):
        if options:
            raise InputError(
                "benchncnn times its own models with ncnn's defaults, so settings have no effect."
            )
        fitted, timings, notes = refit_board(base, sources, out.stem, big_cores)
    elif big_cores:
        raise InputError(f"--big-cores is for a board that runs ncnn, and has no effect on {base.name}.")
    else:
        stated = [timing for source in sources for timing in read_timings(source)]
        timings, notes = [_timing(each, device, options) for each in stated], []
        fitted = refit_device(base.model_copy(update={"name": f"{base.chip} ({out.stem})"}), timings)
    try:
        fitted.device.write(out)
    except OSError as error:
        raise InputError(f"Cannot write {out} ({error.strerror}). Give --out another place.") from error
    _print_fit(base.parameters, fitted, timings, notes, out)


def _load(device: str | Path) -> Device | NcnnDevice:
    return load_ncnn_device(device) if is_ncnn_device(device) else load_device(device)


def _timing(stated: BoardTiming, device: str, options: BackendOptions) -> Timing:
    try:
        workload = resolve_workload(stated.target, shape=stated.shape or None)
        model = cost_model(workload, device, options)
    except NpubenchError as error:
        raise InputError(f"{stated.origin}: {error}") from error
    if stated.batch and stated.batch > 1 and stated.batch != model.batch:
        raise InputError(
            f"{stated.origin} times a batch of {stated.batch}, but {stated.target} has {model.batch}. Give a "
            "workload file that sets the shape, or a CSV with a shape column."
        )
    ms, expected = 1000 * model.batch / stated.value if stated.is_fps else stated.value, model.estimate().ms
    if not 1 / _IMPLAUSIBLE < ms / expected < _IMPLAUSIBLE:
        raise InputError(
            f"{stated.origin} gives {ms:g} ms where about {expected:.3g} ms was expected. Check the unit."
        )
    works, name = [kernel.work for kernel in model.kernels], workload.name or workload.model.stem
    return Timing(name, stated.family or str(workload.model), ms, model.demand, works, model.batch)


def _print_fit(
    start: Table, fitted: Fitted[Any], timings: Sequence[Timing], notes: list[str], out: Path
) -> None:
    columns = {
        "measured": [timing.ms for timing in timings],
        "before": [timing.demand.ms(start).sum() for timing in timings],
        "after": fitted.fitted_ms.tolist(),
    }
    if fitted.left_out_ms is not None:
        columns["left out"] = fitted.left_out_ms.tolist()
    rows = table("model (times in ms)", *columns, right=columns)
    for timing, *times in zip(timings, *columns.values(), strict=True):
        rows.add_row(plain(timing.name), *map(figure, times))
    console, known = Console(highlight=False), fitted.device.evidence
    console.print(rows)
    console.print(f"\nThe range is {known.low:.2f} to {known.high:.2f} times the estimate.")
    console.print(notices(("warning", "", caveat) for caveat in (*notes, *known.caveats)))
    console.print(plain(f"Wrote {out}"), soft_wrap=True)
