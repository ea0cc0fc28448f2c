"""A result as tables that fit 80 columns."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from npubench.findings import Finding
from npubench.reports.result import Data, Estimate, Output, Result, Run, Workload
from npubench.reports.text import STYLES, duration, figure, notices, plain, size, table

_TASK_LABELS = {
    "top1": "top-1",
    "top5": "top-5",
    "psnr": "PSNR dB",
    "ssim": "SSIM",
    "mae": "MAE",
    "iou": "IoU",
}
_NAME_WIDTH = 12
_MOST_OUTPUTS = 8
_MOST_OF_ONE_FINDING = 4
_FRAME_COLUMNS = 7
_SPOILT = "NaN"


def print_result(result: Result, console: Console | None = None) -> None:
    console = console or Console()
    for workload in result.workloads:
        runs = [run for run in result.runs if run.workload == workload.name]
        ran = [run for run in runs if run.status == "ok"]
        compared = [run for run in ran if run.verdict != "reference"]
        console.print(_heading(workload, result))
        sections: list[Iterator[RenderableType]] = [
            _costs(ran),
            _accuracy(compared),
            _agreement(compared),
            _split(compared),
            _frames(compared),
            _task_metrics(ran),
            _findings(workload, runs),
            _summary(workload, runs),
        ]
        for parts in map(list, sections):
            if parts:
                console.print()
                console.print(*parts, sep="\n")
    if result.folder:
        console.print()
        console.print(plain(f"Written to {result.folder}"), soft_wrap=True)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _heading(workload: Workload, result: Result) -> Table:
    def data(source: Data, noun: str) -> str:
        return f"{_count(source.samples, ('synthetic ' if source.synthetic else '') + noun)}: {source.origin}"

    lines = {
        "workload": workload.name,
        "input": data(workload.evaluation, "frame" if workload.state else "sample"),
    }
    if workload.calibration:
        lines["calibration"] = data(workload.calibration, "sample")
    if workload.reference != workload.model:
        lines["reference"] = workload.reference.path
    lines["host"] = f"{result.environment.get('cpu')}, threads: {result.settings.get('threads')}"
    grid = table("", "")
    grid.show_header = False
    for label, text in lines.items():
        grid.add_row(Text(label, "bold"), plain(text))
    return grid


def _summary(workload: Workload, runs: Sequence[Run]) -> Iterator[RenderableType]:
    figures = ("median ms", "95% range", "p90", "p99")
    grid = table("backend", "latency", *figures, "verdict", right=figures)
    # Measured and simulated times stay apart, since they cannot be compared.
    for run in sorted(runs, key=lambda run: (0, run.latency.kind) if run.latency else (1, "")):
        verdict = plain(run.verdict or run.status, STYLES.get(run.verdict or run.status, ""))
        if (latency := run.latency) is None:
            grid.add_row(plain(run.backend), *[""] * 5, verdict)
            continue
        if run.samples < workload.evaluation.samples:
            verdict.append(f"\n{run.samples} of {workload.evaluation.samples}", "dim")
        grid.add_row(
            plain(run.backend),
            plain(latency.kind + ("*" if _is_software(run) else "")),
            figure(latency.median_ms),
            "-".join(map(figure, latency.median_interval_ms or ())) or _count(latency.runs, "run"),
            figure(latency.p90_ms),
            figure(latency.p99_ms),
            verdict,
        )
    yield grid
    if any(run.latency and run.latency.kind == "simulator" for run in runs):
        yield Text("simulator: this host's time to simulate the chip, not the chip's own time.", "dim")
    for run in filter(_is_software, runs):
        yield plain(f"* {run.runtime.get('device')}", "dim")


def _is_software(run: Run) -> bool:
    return run.runtime.get("software") is True


def _costs(runs: Sequence[Run]) -> Iterator[RenderableType]:
    figures = ("compile", "load", "first run", "peak memory", "artifact")
    grid = table("backend", *figures, right=figures)
    for run in runs:
        if cost := run.cost:
            grid.add_row(
                plain(run.backend),
                "cached" if cost.cached else duration(cost.compile_ms),
                *map(duration, (cost.load_ms, cost.first_run_ms)),
                *map(size, (cost.peak_memory_bytes, cost.artifact_bytes)),
            )
    if grid.rows:
        yield grid
    for run in runs:
        if run.latency and len(run.latency.stage_ms) > 1:
            stages = ", ".join(f"{stage} {duration(ms)}" for stage, ms in run.latency.stage_ms.items())
            yield plain(f"{run.backend} stages: {stages}")


def _cosine(value: float | None) -> str:
    return _SPOILT if value is None else f"{value:.6f}"


def _error(value: float | None) -> str:
    return _SPOILT if value is None else f"{value:.1e}" if value else "0"


def _decibels(value: float | None) -> str:
    return _SPOILT if value is None else "exact" if value >= 200 else f"{value:.1f}"


def _shown_outputs(runs: Sequence[Run]) -> list[str]:
    """All, or the worst of too many, in the model's order."""
    worst: dict[str, float] = {}
    for output in (output for run in runs for output in run.outputs):
        sqnr = -1e3 if output.sqnr_db is None else output.sqnr_db
        worst[output.name] = min(sqnr, worst.get(output.name, sqnr))
    kept = sorted(worst, key=worst.__getitem__)[:_MOST_OUTPUTS]
    return [name for name in worst if name in kept]


def _accuracy(runs: Sequence[Run]) -> Iterator[RenderableType]:
    if not runs:
        return
    names = _shown_outputs(runs)
    # A long name would squeeze the figures, so it gets a number here and is spelt out below.
    labels = {name: plain(name) for name in names}
    numbered = [name for name in names if cell_len(labels[name].plain) > _NAME_WIDTH]
    labels |= {name: Text(f"({number})") for number, name in enumerate(numbered, 1)}
    figures = ("cosine", "MSE", "SQNR\ndB", "max\nerror", "worst\nsample", "worst\nchannel")
    grid = table("output", "backend", *figures, right=figures)
    grid.collapse_padding = max(label.cell_len for label in labels.values()) > _NAME_WIDTH - 2
    for name in names:
        for index, run in enumerate(runs):
            output = next(output for output in run.outputs if output.name == name)
            grid.add_row(labels[name] if index == 0 else "", plain(run.backend), *_output_figures(output))
    yield grid
    for name in numbered:
        yield Text.assemble(labels[name], " ", plain(name))
    if len(runs[0].outputs) > len(names):
        yield Text(f"The worst {len(names)} of {len(runs[0].outputs)} outputs; result.json has all.", "dim")


def _output_figures(output: Output) -> list[str]:
    differs = output.mse != 0
    return [
        _cosine(output.cosine),
        _error(output.mse),
        _decibels(output.sqnr_db),
        _error(output.max_error),
        str(output.worst_sample) if differs and output.worst_sample is not None else "",
        str(output.worst_channel.index) if differs and output.worst_channel else "",
    ]


def _by_output(
    title: str, figures: Sequence[str], runs: Sequence[Run], cells: Callable[[Output], Sequence[str]]
) -> Iterator[RenderableType]:
    """A table of the outputs for which `cells` gives any."""
    grid = table("output", "backend", *figures, right=figures)
    grid.columns[1].no_wrap = True
    for name in _shown_outputs(runs):
        label = plain(name)
        for run in runs:
            if row := cells(next(output for output in run.outputs if output.name == name)):
                grid.add_row(label, plain(run.backend), *row)
                label = Text()
    if grid.rows:
        yield Text(title)
        yield grid


def _agreement(runs: Sequence[Run]) -> Iterator[RenderableType]:
    def cells(output: Output) -> list[str]:
        return [
            f"{share:.1%}" for share in (output.top1_agreement, output.top5_agreement) if share is not None
        ]

    return _by_output("Agreement with the reference's best class", ("top-1", "top-5"), runs, cells)


def _split(runs: Sequence[Run]) -> Iterator[RenderableType]:
    def cells(output: Output) -> list[str]:
        split = output.split
        return [_error(split.preprocessing_mse), _error(split.arithmetic_mse)] if split else []

    return _by_output("MSE by cause", ("preprocessing", "arithmetic"), runs, cells)


def _frames(runs: Sequence[Run]) -> Iterator[RenderableType]:
    longest = max((output.frames for run in runs for output in run.outputs), key=len, default=[])
    if len(longest) < 2:
        return
    points = sorted({round(n * (len(longest) - 1) / (_FRAME_COLUMNS - 1)) for n in range(_FRAME_COLUMNS)})
    only_states = all(output.is_state for output in runs[0].outputs)

    def cells(output: Output) -> list[str]:
        frames = output.frames if only_states or not output.is_state else []
        return [_decibels(frames[point].sqnr_db) for point in points if point < len(frames)]

    yield from _by_output("SQNR in dB by frame", [str(longest[point].index) for point in points], runs, cells)


def _task_metrics(runs: Sequence[Run]) -> Iterator[RenderableType]:
    metrics = [(run, metric) for run in runs for metric in run.task_metrics]
    if not metrics:
        return
    labelled = metrics[0][1].against == "labels"
    figures = ("score", "95% range", *(["reference"] if labelled else []))
    grid = table("metric", "backend", *figures, right=figures)
    for name in dict.fromkeys(metric.name for _, metric in metrics):
        label = _TASK_LABELS.get(name, name)
        for run, metric in metrics:
            if metric.name == name:
                interval = " to ".join(_score(name, end) for end in metric.interval or ())
                beside: list[Estimate] = [metric.reference] if metric.reference else []
                cells = (_score(name, metric.value), interval, *(_score(name, it.value) for it in beside))
                grid.add_row(plain(label), plain(run.backend), *cells)
                label = ""
    yield Text("Against the labels" if labelled else "Against the reference's output, for want of labels")
    yield grid


def _score(name: str, value: float | None) -> str:
    if value is None or name == "psnr":
        return _decibels(value)
    return f"{value:.1%}" if name.startswith("top") else f"{value:.4f}"


def _findings(workload: Workload, runs: Sequence[Run]) -> Iterator[RenderableType]:
    sources: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for finding in workload.findings:
        sources[finding.severity, finding.message] = []
    for run in runs:
        if run.message:
            sources[run.status, run.message].append(run.backend)
        for finding in _abridged([finding for finding in run.findings if finding not in workload.findings]):
            sources[finding.severity, finding.message].append(run.backend)
    if sources:
        yield notices((level, ", ".join(backends), message) for (level, message), backends in sources.items())


def _abridged(findings: Sequence[Finding]) -> Iterator[Finding]:
    by_code: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: finding.severity != "error"):
        by_code[finding.code].append(finding)
    for code, alike in by_code.items():
        shown = len(alike) if len(alike) <= _MOST_OF_ONE_FINDING else _MOST_OF_ONE_FINDING - 1
        yield from alike[:shown]
        if rest := alike[shown:]:
            yield Finding(code, f"{len(rest)} more of the kind {code} in result.json.", rest[0].severity)
