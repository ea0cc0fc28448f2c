"""Writing up a finished run as the records of a result."""

from pathlib import Path

from npubench.bench.harness.evaluation import Entry
from npubench.bench.harness.identity import (
    describe_calibration,
    describe_evaluation,
    describe_model,
    labels_digest,
)
from npubench.bench.harness.lane import Lane
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.quant.verdicts import verdict
from npubench.reports.result import ChipEstimate, Run, Workload

_ABOUT_CALIBRATION = ("synthetic-calibration", "evaluated-on-calibration")


def describe_workload(workload: PreparedWorkload, calibrated: bool) -> Workload:
    return Workload(
        name=workload.name,
        model=describe_model(workload.model),
        reference=describe_model(workload.reference),
        inputs={spec.name: list(spec.shape) for spec in workload.model.graph.input_specs},
        evaluation=describe_evaluation(workload.evaluation),
        calibration=describe_calibration(workload.calibration) if calibrated else None,
        labels_digest=labels_digest(workload),
        state=workload.state,
        task=workload.task.kind if workload.task else None,
        findings=[found for found in workload.findings if calibrated or found.code not in _ABOUT_CALIBRATION],
    )


def describe_run(
    workload: Workload, lane: Lane, entry: Entry | None, is_reference: bool, folder: Path | None
) -> Run:
    run = Run(
        workload=workload.name, backend=lane.backend, status=lane.status, message=lane.message, log=lane.log
    )
    if lane.description:
        run.options, run.runtime = lane.description.options, lane.description.facts
        run.options_given = sorted(lane.given_options)
    compiler_findings = lane.compiled.artifact.findings if lane.compiled else ()
    run.artifact = dict(lane.compiled.artifact.facts) if lane.compiled else {}
    if estimate := run.artifact.pop("estimate", None):
        run.estimate = ChipEstimate.model_validate(estimate)
    run.findings = [*workload.findings, *compiler_findings]
    if not (lane.ok and entry and lane.description):
        return run

    card = entry.card
    run.samples, run.cost = card.samples, lane.cost()
    run.latency = lane.timings.latency(lane.description.latency_kind)
    run.outputs, run.task_metrics, run.overflows = card.outputs(), card.task.metrics(), card.overflows()
    run.signatures = entry.signatures
    run.files = entry.write_files(folder) if folder else {}
    observed = [*card.findings(), *lane.timings.findings(run.latency)]
    run.findings += [*observed, *entry.context_findings()]
    # A compiler's warning names a risk, and the outputs show whether it did harm.
    observed += [finding for finding in compiler_findings if finding.severity == "error"]
    run.verdict = verdict((meter.total.sqnr_db for meter in card.judged()), observed)
    if is_reference and run.verdict == "match":
        run.verdict = "reference"
    return run
