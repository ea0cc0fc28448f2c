"""Which outputs a workload's task is about, and the labels for them."""

from collections.abc import Callable
from math import prod

from npubench.bench.preparing.prepared import Labels, Task
from npubench.bench.preparing.schema import TaskSettings, Workload
from npubench.errors import InputError
from npubench.models.data.fitting import layout_of
from npubench.models.data.sources import StoredDataset
from npubench.models.graph import Graph, TensorSpec
from npubench.models.inputs import check_names, show_shape


def task_and_labels(
    workload: Workload, graph: Graph, stored: StoredDataset | None
) -> tuple[Task | None, Labels | None]:
    """Labels without a task mean the first task that the model's outputs allow."""
    if workload.task is None and workload.labels is None:
        return None, None
    outputs = [
        graph.specs[name]
        for name in graph.outputs
        if name in graph.specs and name not in workload.state.values()
    ]
    settings = workload.task or _likely_task(outputs)
    task = _resolve(settings, outputs, graph)
    if workload.labels is None:
        return task, None
    if stored is None:
        raise InputError("Labels need the data that they describe. Give it with --input.")
    if task.kind == "classification":
        from npubench.models.data.class_labels import read_classes

        return task, read_classes(workload.labels, graph.specs[task.output], stored)
    from npubench.models.data.picture_labels import read_picture_labels

    is_matte = task.kind == "matting"
    value_range = (0.0, 1.0) if is_matte else task.value_range
    output = graph.specs[task.output]
    return task, read_picture_labels(
        workload.labels, output, stored, workload.preprocess, value_range, is_matte
    )


def _channels(spec: TensorSpec) -> int:
    """0 for a tensor that is no picture."""
    if len(spec.shape) not in (3, 4) or _is_scores(spec):
        return 0
    return spec.shape[-3 if layout_of(spec.shape, None) == "nchw" else -1]


def _is_scores(spec: TensorSpec) -> bool:
    classes = spec.shape[1:] or spec.shape
    return spec.size > 1 and prod(classes) == max(classes) > 1


_FITS: dict[str, Callable[[TensorSpec], bool]] = {
    "classification": _is_scores,
    "matting": lambda spec: _channels(spec) == 1,
    "picture": lambda spec: _channels(spec) in (1, 3),
}


def _likely_task(outputs: list[TensorSpec]) -> TaskSettings:
    for kind, fits in _FITS.items():
        if any(map(fits, outputs)):
            return TaskSettings.model_validate(kind)
    raise InputError(
        f"Labels need an output of scores, a matte or a picture, but the model has {_list(outputs)}."
    )


def _resolve(settings: TaskSettings, outputs: list[TensorSpec], graph: Graph) -> Task:
    check_names("The task", filter(None, (settings.output, settings.foreground)), graph.outputs, "output")
    candidates = [spec for spec in outputs if settings.output in (None, spec.name)]
    fitting = [spec for spec in candidates if _FITS[settings.kind](spec)]
    if not fitting:
        raise InputError(f"No output has the shape for a {settings.kind} task, among {_list(candidates)}.")
    if len(fitting) > 1:
        raise InputError(
            f"Several outputs fit a {settings.kind} task: {_list(fitting)}. Choose one with --task-output."
        )
    output, foreground = fitting[0], settings.foreground
    if settings.kind == "matting":
        colours = [spec.name for spec in outputs if _channels(spec) == 3 and spec.size == 3 * output.size]
        if foreground and foreground not in colours:
            raise InputError(f"The foreground {foreground!r} is not a colour picture of the matte's size.")
        foreground = foreground or (colours[0] if len(colours) == 1 else None)
    return Task(settings.kind, output.name, foreground, settings.value_range)


def _list(specs: list[TensorSpec]) -> str:
    return ", ".join(f"{spec.name!r} ({show_shape(spec.shape)})" for spec in specs) or "none of a fixed shape"
