"""Opening a workload's model, data and labels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npubench.backends.registry import build_files
from npubench.bench.tasks.base import Labels, Task, TaskSettings, TaskSetup
from npubench.bench.tasks.binding import bind_task
from npubench.bench.workload.data import WorkloadData
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.bench.workload.reference import load_reference
from npubench.bench.workload.schema import Workload
from npubench.errors import InputError
from npubench.findings import Finding
from npubench.models.data.sources import StoredDataset
from npubench.models.graph import Graph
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
    about_build_files = _build_file_findings(workload)
    file = ModelFile(workload.model, workload.outputs, workload.input_order)
    data = WorkloadData(workload, file)
    model = data.load_model()
    evaluation, calibration = data.datasets(model)
    reference, about_reference = load_reference(workload, model, file.origin, data)
    task, labels, about_task = _task_and_labels(workload, model.graph, data.evaluation)
    reuses_calibration = data.evaluates_on_calibration()
    findings = (
        *_caveats(workload, data, reuses_calibration),
        *data.findings,
        *model.findings,
        *reference.findings,
        *about_reference,
        *about_task,
        *about_build_files,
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


def _task_and_labels(
    workload: Workload, graph: Graph, data: StoredDataset | None
) -> tuple[Task[Any] | None, Labels | None, list[Finding]]:
    source = workload.labels
    if workload.task is None and source is None:
        return None, None, []
    if source is not None and data is None:
        raise InputError("Labels need the data that they describe. Give it with --input.")
    setup = TaskSetup(
        graph,
        [name for name in graph.outputs if name not in workload.state.values()],
        workload.preprocess,
        workload.classes,
        workload.label_offset,
        workload.trained,
        is_sequence=bool(workload.state),
    )
    task, findings = bind_task(workload.task or TaskSettings(), setup, source, len(data or ()))
    return task, None if source is None or data is None else task.load_labels(source, data, setup), findings


def _build_file_findings(workload: Workload) -> list[Finding]:
    """About the model and the calibration data, as far as they come from a vendor's build file."""
    used = [x for x in (workload.model, workload.calib and workload.calib.path) if isinstance(x, Path)]
    # A missing file is reported where the backend's settings are checked.
    files = [(path, reader) for path, reader in build_files(workload.backends).items() if path.is_file()]
    return [finding for path, reader in files for finding in reader.path_findings(path, used)]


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
