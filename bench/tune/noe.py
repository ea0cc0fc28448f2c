"""Tuning for the Cix NPU: `tuned.onnx`, `tuned.cfg` and the calibration data."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from npubench.bench.quantize import noe_options
from npubench.bench.tune.checking import beyond_cfg, run_command, unstated_findings
from npubench.bench.tune.job import Job, Tuned
from npubench.errors import InputError
from npubench.findings import Finding
from npubench.models.graph import Graph
from npubench.models.handover import strip_exporter_notes
from npubench.models.onnx_file import read_onnx
from npubench.models.origin import Origin
from npubench.models.serde import to_proto
from npubench.quant.cost.estimate import estimate
from npubench.quant.targets.noe.cfg import read_cfg
from npubench.quant.targets.noe.cfg_writer import write_cfg
from npubench.quant.targets.noe.compiler import build_program
from npubench.quant.targets.noe.findings import plan_findings
from npubench.quant.targets.noe.plan import QuantPlan
from npubench.quant.targets.noe.program import Simulator
from npubench.quant.tuning.candidate import Build, precisions_in
from npubench.quant.tuning.search import Outcome, search
from npubench.quant.tuning.trials import Trials
from npubench.reports.figures import count
from npubench.reports.schemas.tuning import RaisedLayer, Step

_MODEL, _CFG = "tuned.onnx", "tuned.cfg"
NOE_FILES = (_MODEL, _CFG, "tuned-calib.np[yz]", "tuned-layers.json")
_DEVICE = "CixP1"
_FEW_SAMPLES = 8


def tune_noe(job: Job) -> Tuned:
    workload, options = job.workload, noe_options(job.workload, job.settings)
    if options.ranges:
        raise InputError("Tuning chooses the ranges itself. Leave out `ranges`.")
    model, cfg = job.folder / _MODEL, job.folder / _CFG
    for source in filter(None, (workload.model.path, workload.reference.path, options.cfg)):
        if source.resolve() in (model.resolve(), cfg.resolve()):
            raise InputError(f"Tuning would overwrite its own input {source}. Give --out another folder.")
    origin = _origin(job)
    trials = Trials(
        workload.reference.graph,
        job.samples,
        workload.state,
        job.threads,
        job.budget,
        job.progress.step,
    )
    outcome = search(workload.model.graph, options.settings(), trials, job.goal, _layer_times)
    built = outcome.after.built

    like = read_cfg(options.cfg) if options.cfg else None

    def write(folder: Path) -> list[Path]:
        graph = built.plan.network.graph
        proto = to_proto(graph.subgraph(graph.outputs))
        strip_exporter_notes(proto)
        origin.store_in(proto)
        (folder / _MODEL).write_bytes(proto.SerializeToString())
        files = write_cfg(folder / _CFG, folder / _MODEL, graph, built.plan.settings, job.samples, like)
        return [folder / _MODEL, *files]

    before, after = outcome.before.score, outcome.after.score
    scored_on = "calibration samples set aside" if len(job.samples) > 1 else "the one calibration sample"
    if job.has_own_evaluation:
        scored_on = workload.evaluation.origin
        before, after = (
            job.evaluate(
                Simulator(build_program(trial.built.plan), job.threads).run, f"Scoring {when} tuning"
            )
            for when, trial in (("before", outcome.before), ("after", outcome.after))
        )
    steps = [
        Step(
            name=each.name,
            kept=each.kept,
            sqnr_db=each.score.sqnr_db if each.score else None,
            detail=each.detail,
        )
        for each in outcome.attempts
    ]
    findings = [*options.findings(), *plan_findings(built.plan), *_findings(job, outcome)]
    findings += unstated_findings(job.described)
    settings = options.model_dump(include={"exact_ranges"}, exclude_none=True)
    command = run_command(cfg, "noe", beyond_cfg(job.described), settings)
    return Tuned(before, after, scored_on, steps, _raised(built), findings, write, command, built.names)


def _origin(job: Job) -> Origin:
    """A tuned model that is tuned again still goes back to the first original."""
    earlier = Origin.stored_in(read_onnx(job.workload.model.path)[0])
    if earlier and job.workload.reference is job.workload.model:
        return earlier.by_name()
    pins = (earlier.pins if earlier else {}) | job.described.pin
    return Origin.of(Path(job.workload.reference.path), job.folder, pins)


def _layer_times(graph: Graph, precisions: Mapping[str, str]) -> dict[str, float]:
    return {layer.name: layer.ms for layer in estimate(graph, _DEVICE, precisions).layers}


def _raised_nodes(plan: QuantPlan) -> dict[str, str]:
    precisions = precisions_in(plan)
    return {x.name: precisions[x.outputs[0]] for x in plan.network.layers if x.outputs[0] in precisions}


def _raised(built: Build) -> list[RaisedLayer]:
    precisions, inputs = precisions_in(built.plan), built.plan.network.graph.inputs
    return [
        RaisedLayer(name=name, format=precisions[name], detail="input")
        for name in inputs
        if name in precisions
    ] + [
        RaisedLayer(name=built.names.get(name, name), format=precision, detail=f"{name} in {_MODEL}")
        for name, precision in _raised_nodes(built.plan).items()
    ]


def _findings(job: Job, outcome: Outcome) -> Iterator[Finding]:
    if len(job.samples) < _FEW_SAMPLES:
        yield Finding(
            "few-calibration-samples",
            f"With {count(len(job.samples), 'calibration sample')}, tuning may fit those alone. Give 32 or "
            "more, and check the gain with --input.",
        )
    if outcome.after is outcome.before:
        yield Finding("nothing-helped", "No step lowered the error, so the model and settings are as given.")
        return
    plans = outcome.before.built.plan, outcome.after.built.plan
    before, after = (
        estimate(
            plan.network.graph,
            _DEVICE,
            {name: "float16" if kind == "bfloat16" else kind for name, kind in _raised_nodes(plan).items()},
        ).ms
        for plan in plans
    )
    message = f"Estimated time on the {_DEVICE}: {before:.3g} ms before tuning, {after:.3g} ms after."
    yield Finding("tuned-estimate", message, "note")
