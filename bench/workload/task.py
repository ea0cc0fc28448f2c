"""Which outputs a workload's task is about, and the labels for them."""

from collections.abc import Callable
from math import prod
from pathlib import Path

from npubench.bench.workload.prepared import Labels, Task, TaskKind
from npubench.bench.workload.schema import TaskSettings, Workload
from npubench.errors import InputError
from npubench.findings import Finding
from npubench.models.data.fitting import layout_of
from npubench.models.data.folders import list_data
from npubench.models.data.sources import StoredDataset
from npubench.models.graph import Array, Graph, TensorSpec
from npubench.models.inputs import check_names, show_shape

_BOUNDING = ("Sigmoid", "HardSigmoid", "Softmax", "Clip")
_MOVING = ("Gather", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def task_and_labels(
    workload: Workload, graph: Graph, stored: StoredDataset | None
) -> tuple[Task | None, Labels | None, list[Finding]]:
    """Labels without a task mean the task that they and the model's outputs allow."""
    if workload.task is None and workload.labels is None:
        return None, None, []
    if workload.labels is not None and stored is None:
        raise InputError("Labels need the data that they describe. Give it with --input.")
    outputs = [
        graph.specs[name]
        for name in graph.outputs
        if name in graph.specs and name not in workload.state.values()
    ]
    settings, findings = workload.task or TaskSettings(), []
    check_names("The task", filter(None, (settings.output, settings.foreground)), graph.outputs, "output")
    candidates = [spec for spec in outputs if settings.output in (None, spec.name)]
    kind = settings.kind
    if kind is None:
        kind, *others = _likely_kinds(workload, settings, candidates, graph, stored)
        if others:
            message = f"The labels were scored as a {kind} task. If that is wrong, give --task {others[0]}."
            findings.append(Finding("task-assumed", message, "note"))
    task = _resolve(kind, settings, candidates, outputs)
    if workload.labels is None or stored is None:
        return task, None, findings
    output = graph.specs[task.output]
    if task.kind == "classification":
        from npubench.models.data.class_labels import read_classes

        classes = read_classes(workload.labels, output, stored, workload.classes, workload.label_offset)
        return task, classes, findings
    from npubench.models.data.picture_labels import read_picture_labels

    is_matte = task.kind == "matting"
    value_range = (0.0, 1.0) if is_matte else task.value_range
    pictures = read_picture_labels(
        workload.labels, output, stored, workload.preprocess, value_range, is_matte
    )
    return task, pictures, findings


def _channels(spec: TensorSpec) -> int:
    """0 for a tensor that is no picture."""
    if len(spec.shape) not in (3, 4) or _is_scores(spec):
        return 0
    return spec.shape[-3 if layout_of(spec.shape, None) == "nchw" else -1]


def _is_scores(spec: TensorSpec) -> bool:
    classes = spec.shape[1:] or spec.shape
    return spec.size > 1 and prod(classes) == max(classes) > 1


_FITS: dict[TaskKind, Callable[[TensorSpec], bool]] = {
    "classification": _is_scores,
    "matting": lambda spec: _channels(spec) == 1,
    "picture": lambda spec: _channels(spec) in (1, 3),
}


def _likely_kinds(
    workload: Workload,
    settings: TaskSettings,
    outputs: list[TensorSpec],
    graph: Graph,
    stored: StoredDataset | None,
) -> list[TaskKind]:
    """The likeliest kind of task, and then another if the choice was close."""
    kinds = [kind for kind, fits in _FITS.items() if any(map(fits, outputs))]
    if not kinds:
        raise InputError(
            f"Labels need an output of scores, a matte or a picture, but the model has {_list(outputs)}."
        )
    if settings.foreground or "value_range" in settings.model_fields_set:
        return ["matting" if settings.foreground else "picture"]
    labels = workload.labels
    if labels is None or stored is None or len(kinds) == 1:
        return kinds[:1]
    if kinds[0] == "classification" and not _is_flat_picture_folder(labels):
        return kinds[:1]
    if "matting" not in kinds:
        return ["picture"]
    from npubench.models.data.picture_labels import look_of

    matte = next(filter(_FITS["matting"], outputs))
    colours = [spec for spec in outputs if _channels(spec) == 3]
    look = look_of(labels, len(stored), colours)
    if look != "grey":
        return ["matting" if look == "mask" else "picture"]
    takes_colour = any(_channels(spec) >= 3 for spec in graph.input_specs)
    is_matte = colours or (takes_colour and _is_bounded(matte.name, graph))
    return ["matting", "picture"] if is_matte else ["picture", "matting"]


def _is_flat_picture_folder(labels: Path | Array) -> bool:
    if not (isinstance(labels, Path) and labels.is_dir()):
        return False
    return any(file.parent == labels for file in list_data(labels).files)


def _is_bounded(name: str, graph: Graph) -> bool:
    producers = graph.producers()
    while name in producers and producers[name].op in _MOVING:
        name = producers[name].inputs[0]
    return name in producers and producers[name].op in _BOUNDING


def _resolve(
    kind: TaskKind, settings: TaskSettings, candidates: list[TensorSpec], outputs: list[TensorSpec]
) -> Task:
    fitting = [spec for spec in candidates if _FITS[kind](spec)]
    if not fitting:
        raise InputError(f"No output has the shape for a {kind} task, among {_list(candidates)}.")
    colours = [spec for spec in fitting if _channels(spec) == 3]
    if settings.kind is None and kind == "picture":
        # A matte or a mask beside a colour picture is not what picture labels are for.
        fitting = colours or fitting
    if len(fitting) > 1:
        raise InputError(
            f"Several outputs fit a {kind} task: {_list(fitting)}. Choose one with --task-output."
        )
    output, foreground = fitting[0], settings.foreground
    if kind == "matting":
        names = [spec.name for spec in outputs if _channels(spec) == 3 and spec.size == 3 * output.size]
        if foreground and foreground not in names:
            raise InputError(f"The foreground {foreground!r} is not a colour picture of the matte's size.")
        foreground = foreground or (names[0] if len(names) == 1 else None)
    return Task(kind, output.name, foreground, settings.value_range)


def _list(specs: list[TensorSpec]) -> str:
    return ", ".join(f"{spec.name!r} ({show_shape(spec.shape)})" for spec in specs) or "none of a fixed shape"
