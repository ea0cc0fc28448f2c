"""Tuning for Ascend: the `--keep_dtype` file that removes overflow."""

from collections.abc import Iterator

from npubench.backends.ascend.atc.compiler import missing_kernels
from npubench.backends.ascend.atc.precision import read_precision
from npubench.backends.ascend.options import AscendOptions
from npubench.backends.registry import parse_options
from npubench.bench.tuning.checking import run_command
from npubench.bench.tuning.job import Job, Tuned
from npubench.files import replacing
from npubench.findings import Finding, name_some
from npubench.models.executor import Executor
from npubench.models.graph import Graph
from npubench.quant.targets.ascend.execution import Simulation
from npubench.quant.targets.ascend.precision import Precision
from npubench.quant.tuning.overflow import remove_overflow
from npubench.quant.tuning.scoring import Score, score
from npubench.reports.tuning import RaisedLayer, Step

_FILE = "keep_dtype.cfg"


def tune_ascend(job: Job) -> Tuned:
    workload, graph = job.workload, job.workload.model.graph
    options = parse_options("ascend", workload.options.get("ascend", {}) | dict(job.settings))
    assert isinstance(options, AscendOptions)
    given = read_precision(options, graph)
    tuned, left = remove_overflow(graph, given, job.samples, job.threads, job.budget, job.progress.step)
    kept = [node for node in graph.nodes if node.name in tuned.keep]
    path = job.folder / _FILE
    with replacing(path) as scratch:
        scratch.write_text("".join(f"{node.name}\n" for node in kept), encoding="utf-8")

    before = _score(job, given, "Scoring before tuning")
    after = before if tuned == given else _score(job, tuned, "Scoring after tuning")
    detail = f"{len(tuned.keep - given.keep)} more nodes in float32"
    return Tuned(
        before,
        after,
        workload.evaluation.origin if job.has_own_evaluation else "the calibration samples",
        [Step(name="overflow", kept=tuned != given, sqnr_db=after.sqnr_db, detail=detail)],
        [RaisedLayer(name=node.name, format="float32", detail=node.op) for node in kept],
        list(_findings(graph, tuned, left)),
        [path],
        run_command(job.target, "ascend", job.keywords, {**job.settings, "keep_dtype": path}),
    )


def _score(job: Job, precision: Precision, description: str) -> Score:
    graph = job.workload.model.graph
    simulation = Simulation(graph, precision, count_overflows=False, threads=job.threads)
    if job.has_own_evaluation:
        return job.evaluate(lambda feeds: simulation.run(feeds)[0], description)
    job.progress.step(description)
    wanted = map(Executor(job.workload.reference.graph, job.threads).run, job.samples)
    return score(wanted, (simulation.run(feeds)[0] for feeds in job.samples), graph.outputs)


def _findings(graph: Graph, precision: Precision, left: list[str]) -> Iterator[Finding]:
    if left:
        message = f"{name_some(left)} still overflow(s) float16 on the calibration data."
        yield Finding("overflow-remains", message, "error", tuple(left))
    elif not precision.keep:
        yield Finding(
            "no-overflow", f"Nothing overflows on the calibration data, so {_FILE} is empty.", "note"
        )
    if slow := missing_kernels(graph, precision):
        yield slow
