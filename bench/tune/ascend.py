"""Tuning for Ascend: the `--keep_dtype` file that removes overflow."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from npubench.backends.ascend.atc.compiler import missing_kernels
from npubench.backends.ascend.atc.precision import read_precision
from npubench.backends.ascend.options import AscendOptions
from npubench.backends.registry import parse_options
from npubench.bench.tune.checking import run_command
from npubench.bench.tune.job import Job, Tuned
from npubench.findings import Finding, name_some
from npubench.models.executor import Executor
from npubench.models.graph import Graph
from npubench.quant.targets.ascend.execution import Simulation
from npubench.quant.targets.ascend.precision import Precision
from npubench.quant.targets.ascend.tuning import remove_overflow, selector
from npubench.quant.tuning.scoring import Run, Score, score
from npubench.quant.tuning.trials import check_finite
from npubench.reports.schemas.tuning import RaisedLayer, Step

KEEP_FILE = "keep_dtype.cfg"


def tune_ascend(job: Job) -> Tuned:
    workload, graph = job.workload, job.workload.model.graph
    options = parse_options("ascend", workload.options.get("ascend", {}) | dict(job.settings))
    assert isinstance(options, AscendOptions)
    given = read_precision(options, graph)
    reference = Executor(workload.reference.graph, job.threads).run
    check_finite(reference, job.samples, 1)

    @cache
    def on_calibration(keep: frozenset[str]) -> Score:
        job.progress.step("Scoring the calibration samples")
        run = _simulator(job, replace(given, keep=keep))
        return score(map(reference, job.samples), map(run, job.samples), graph.outputs)

    def is_worse(precision: Precision) -> bool:
        return bool(on_calibration(precision.keep).worse_than(on_calibration(given.keep)))

    def scored(precision: Precision, when: str) -> Score:
        if job.has_own_evaluation:
            return job.evaluate(_simulator(job, precision), f"Scoring {when} tuning")
        return on_calibration(precision.keep)

    tuned, left = remove_overflow(
        graph, given, job.samples, is_worse, job.threads, job.budget, job.progress.step
    )
    kept = [node for node in graph.nodes if node.name in tuned.keep]

    def write(folder: Path) -> list[Path]:
        lines = dict.fromkeys(map(selector, kept))
        (folder / KEEP_FILE).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return [folder / KEEP_FILE]

    before = scored(given, "before")
    after = before if tuned == given else scored(tuned, "after")
    detail = f"{len(tuned.keep - given.keep)} more nodes in float32"
    return Tuned(
        before,
        after,
        workload.evaluation.origin if job.has_own_evaluation else "the calibration samples",
        [Step(name="overflow", kept=tuned != given, sqnr_db=after.sqnr_db, detail=detail)],
        [RaisedLayer(name=node.name, format="float32", detail=node.op) for node in kept],
        list(_findings(graph, tuned, left)),
        write,
        run_command(
            job.target, "ascend", job.keywords, {**job.settings, "keep_dtype": job.folder / KEEP_FILE}
        ),
    )


def _simulator(job: Job, precision: Precision) -> Run:
    simulation = Simulation(job.workload.model.graph, precision, count_overflows=False, threads=job.threads)
    return lambda feeds: simulation.run(feeds)[0]


def _findings(graph: Graph, precision: Precision, left: list[str]) -> Iterator[Finding]:
    if left:
        message = f"{name_some(left)} still overflow(s) float16 on the calibration data."
        yield Finding("overflow-remains", message, "error", tuple(left))
    elif not precision.keep:
        yield Finding(
            "no-overflow", f"Nothing overflows on the calibration data, so {KEEP_FILE} is empty.", "note"
        )
    if slow := missing_kernels(graph, precision):
        yield slow
