"""How each run's metrics moved over a series of results."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from markupsafe import Markup

from npubench.reports.formatting import EXACT_DB, three_digits
from npubench.reports.html.charts import Point, plot
from npubench.reports.result import Result, Run, WorkloadRecord
from npubench.reports.summary import is_software, threads_of, worst_output


class _Entry(NamedTuple):
    position: int
    result: Result
    workload: WorkloadRecord
    run: Run


@dataclass(frozen=True)
class Series:
    """One metric's chart, with its latest value."""

    title: str
    latest: str
    chart: Markup


@dataclass(frozen=True)
class Trend:
    """One workload's history on one backend.

    `outcomes` has one run for each result, or None where the result lacks it.
    """

    workload: str
    label: str
    outcomes: list[Run | None]
    series: list[Series]


class _Measure(NamedTuple):
    """A metric to chart. Its values are comparable only while `basis` stays the same."""

    title: str
    unit: str
    least_span: float
    read: Callable[[Run], float | None]
    basis: Callable[[_Entry], object]


def _sqnr(run: Run) -> float | None:
    sqnr = output.sqnr_db if (output := worst_output(run)) else None
    return None if sqnr is None or sqnr >= EXACT_DB else sqnr


def _time(kind: str, software: bool = False) -> Callable[[Run], float | None]:
    def read(run: Run) -> float | None:
        return (
            run.latency.median_ms
            if run.latency and (run.latency.kind, is_software(run)) == (kind, software)
            else None
        )

    return read


def _machine(entry: _Entry) -> object:
    result, run = entry.result, entry.run
    return result.environment.get("cpu"), threads_of(run, result), run.host, run.runtime.get("device")


_MEASURES = (
    _Measure(
        "Worst output's SQNR", "dB", 4, _sqnr, lambda it: (it.workload.evaluation.digest, it.run.samples)
    ),
    _Measure("Measured time", "ms", 0, _time("measured"), _machine),
    _Measure("Measured time, software GPU", "ms", 0, _time("measured", software=True), _machine),
    _Measure("Simulator time, not the chip's", "ms", 0, _time("simulator"), _machine),
    _Measure(
        "Estimate for the chip",
        "ms",
        0,
        lambda run: run.estimate.ms if run.estimate else None,
        lambda it: it.run.estimate and (it.run.estimate.device, it.run.estimate.threads),
    ),
)


def trends(results: Sequence[Result]) -> list[Trend]:
    """The history of each run in the results, which go from the oldest to the newest."""
    histories: defaultdict[tuple[str, str], list[_Entry]] = defaultdict(list)
    for position, result in enumerate(results):
        for workload in result.workloads:
            for run in result.runs_of(workload):
                histories[workload.name, run.label].append(_Entry(position, result, workload, run))
    found = []
    for (name, label), entries in histories.items():
        runs = {entry.position: entry.run for entry in entries}
        found.append(Trend(name, label, [runs.get(n) for n in range(len(results))], list(_series(entries))))
    return found


def _series(entries: Sequence[_Entry]) -> Iterator[Series]:
    ends = f"{entries[0].result.created:%Y-%m-%d}", f"{entries[-1].result.created:%Y-%m-%d}"
    for measure in _MEASURES:
        values = {entry.position: measure.read(entry.run) for entry in entries}
        shown = {
            n: f"{three_digits(value)} {measure.unit}" for n, value in values.items() if value is not None
        }
        if not shown:
            continue
        points = [
            Point(n, values[n], f"{result.created:%Y-%m-%d %H:%M}: {shown.get(n)}")
            for n, result, _, _ in entries
        ]
        having = (entry for entry in entries if entry.position in shown)
        breaks = [now.position for then, now in pairwise(having) if measure.basis(then) != measure.basis(now)]
        chart = plot(measure.title, points, ends, measure.least_span, breaks)
        yield Series(measure.title, shown.get(entries[-1].position, ""), chart)
