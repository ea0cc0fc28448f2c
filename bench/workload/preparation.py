"""Opening a workload's model, data and labels."""

from collections.abc import Iterator

from npubench.bench.workload.data import WorkloadData
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.bench.workload.reference import load_reference
from npubench.bench.workload.schema import Workload
from npubench.bench.workload.task import task_and_labels
from npubench.findings import Finding
from npubench.models.loading import ModelFile

_SYNTHETIC_CALIBRATION = Finding(
    "synthetic-calibration", "The calibration data is made up, so scales may be off. Give --calib."
)
_EVALUATED_ON_CALIBRATION = Finding(
    "evaluated-on-calibration",
    "The evaluation data is the calibration data, which flatters int8 accuracy. Give different --calib and "
    "--input.",
)


def prepare(workload: Workload) -> PreparedWorkload:
    """Open and check the workload's files. The samples themselves are read, and checked, as they are used."""
    about_cfg = _about_cfg(workload)
    file = ModelFile(workload.model, workload.outputs, workload.input_order)
    data = WorkloadData(workload, file)
    model = data.load_model()
    evaluation, calibration = data.datasets(model)
    reference, about_reference = load_reference(workload, model, file.origin, data)
    task, labels, about_task = task_and_labels(workload, model.graph, data.evaluation)
    reuses_calibration = data.evaluates_on_calibration()
    findings = (
        *_caveats(workload, data, reuses_calibration),
        *data.findings,
        *model.findings,
        *reference.findings,
        *about_reference,
        *about_task,
        *about_cfg,
    )
    return PreparedWorkload(
        name=workload.name or model.name,
        model=model,
        reference=reference,
        evaluation=evaluation,
        calibration=calibration,
        state=workload.state,
        task=task,
        labels=labels,
        options=workload.backends,
        findings=tuple(dict.fromkeys(findings)),
        calibration_findings=(_SYNTHETIC_CALIBRATION, _EVALUATED_ON_CALIBRATION),
        trained=workload.trained,
        has_own_evaluation=workload.input is not None and not reuses_calibration,
    )


def _about_cfg(workload: Workload) -> list[Finding]:
    if "cfg" not in workload.backends.get("noe", {}):
        return []
    from npubench.bench.workload.cfg_target import path_findings

    return path_findings(workload)


def _caveats(workload: Workload, data: WorkloadData, reuses_calibration: bool) -> Iterator[Finding]:
    """What a reader must know about where the numbers come from."""
    if data.evaluation is None or data.evaluation.synthetic:
        yield Finding("synthetic-input", "The inputs are made up, so real accuracy may differ. Give --input.")
    if data.calibration is None or data.calibration.synthetic:
        yield _SYNTHETIC_CALIBRATION
    if not workload.trained:
        yield Finding(
            "untrained-weights",
            "The weights are untrained: latency holds, but accuracy says little about a trained model.",
        )
    if reuses_calibration:
        yield _EVALUATED_ON_CALIBRATION
