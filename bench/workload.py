"""From a TARGET to a workload that is ready to run."""

from collections.abc import Iterator

from npubench.bench.prepared import PreparedWorkload
from npubench.bench.workload_data import WorkloadData
from npubench.bench.workload_schema import Workload
from npubench.bench.workload_target import resolve_workload
from npubench.bench.workload_task import task_and_labels
from npubench.errors import InputError
from npubench.findings import Finding
from npubench.models.graph import Graph
from npubench.models.inputs import show_shape
from npubench.models.loading import ModelFile
from npubench.models.model import Model

__all__ = ["Workload", "prepare", "resolve_workload"]


def prepare(workload: Workload) -> PreparedWorkload:
    """Open and check the workload's files. The samples themselves are read, and checked, as they are used."""
    file = ModelFile(workload.model, workload.outputs, workload.input_order)
    data = WorkloadData(workload, file)
    model = file.load(data.shapes, workload.pin, data.examples)
    evaluation, calibration = data.datasets(model)
    reference = _reference(workload, model, data)
    task, labels = task_and_labels(workload, model.graph, data.evaluation)
    findings = (*_caveats(workload, data), *data.findings, *model.findings, *reference.findings)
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
    )


def _reference(workload: Workload, model: Model, data: WorkloadData) -> Model:
    if workload.reference is None or workload.reference == workload.model:
        return model
    file = ModelFile(workload.reference, workload.outputs)
    pins = {spec.name: workload.pin[spec.name] for spec in file.inputs if spec.name in workload.pin}
    theirs = [spec.name for spec in file.inputs if spec.name not in pins]
    if set(theirs) != set(model.graph.inputs) or not set(file.outputs) >= set(model.graph.outputs):
        raise InputError(
            f"The reference {file.path} maps {', '.join(theirs)} to {', '.join(file.outputs)}, but the "
            f"model maps {', '.join(model.graph.inputs)} to {', '.join(model.graph.outputs)}. The names "
            "must be the same."
        )
    try:
        reference = file.load(
            {spec.name: spec.shape for spec in model.graph.input_specs}, pins, data.examples
        )
    except InputError as error:
        raise InputError(f"In the reference {file.path}: {error}") from error
    for name in (*model.graph.inputs, *model.graph.outputs):
        wanted, found = _describe(model.graph, name), _describe(reference.graph, name)
        if wanted and found and wanted != found:
            raise InputError(f"{name!r} is {found} in the reference {file.path}, but {wanted} in the model.")
    return reference


def _describe(graph: Graph, name: str) -> str | None:
    spec = graph.specs.get(name)
    return f"{spec.dtype} {show_shape(spec.shape)}" if spec else None


def _caveats(workload: Workload, data: WorkloadData) -> Iterator[Finding]:
    """What a reader must know about where the numbers come from."""
    if data.evaluation is None or data.evaluation.synthetic:
        yield Finding(
            "synthetic-input", "The inputs are made up, so real accuracy may differ. Give --input."
        )
    if data.calibration is None or data.calibration.synthetic:
        yield Finding(
            "synthetic-calibration",
            "The calibration data is made up, so scales may be off. Give --calib.",
        )
    if not workload.trained:
        yield Finding(
            "untrained-weights",
            "The weights are untrained: latency holds, but accuracy says little about a trained model.",
        )
    if data.evaluates_on_calibration():
        yield Finding(
            "evaluated-on-calibration",
            "The evaluation data is the calibration data, which flatters int8 accuracy. Give different "
            "--calib and --input.",
        )
