"""From a TARGET to a workload that is ready to run."""

from npubench.bench.prepared import PreparedWorkload, Task
from npubench.bench.workload_schema import Workload
from npubench.bench.workload_target import resolve_workload
from npubench.findings import Finding
from npubench.models.data.synthetic import RandomDataset
from npubench.models.loading import load_model

__all__ = ["Workload", "prepare", "resolve_workload"]


def prepare(workload: Workload) -> PreparedWorkload:
    if workload.input or workload.calib:
        raise NotImplementedError("reading data files")
    model = load_model(workload.model)
    specs = model.graph.input_specs
    task = workload.task
    return PreparedWorkload(
        name=workload.name or model.name,
        model=model,
        reference=load_model(workload.reference) if workload.reference else model,
        evaluation=RandomDataset(specs),
        calibration=RandomDataset(specs, seed=1),
        state=workload.state,
        task=task
        and Task(task.kind, task.output or model.graph.outputs[0], task.foreground, task.value_range),
        options=workload.backends,
        findings=(
            Finding("synthetic-input", "The inputs are random values."),
            Finding("synthetic-calibration", "The calibration data is random values."),
        ),
    )
