"""The float model that a workload is scored against."""

from collections.abc import Iterator
from pathlib import Path

from npubench.backends.registry import build_files
from npubench.bench.workload.data import WorkloadData
from npubench.bench.workload.schema import Workload
from npubench.errors import InputError
from npubench.files import shown
from npubench.findings import Finding
from npubench.models.graph import Graph
from npubench.models.inputs import show_shape
from npubench.models.loading import ModelFile
from npubench.models.model import Model
from npubench.models.origin import Origin


def load_reference(
    workload: Workload, model: Model, origin: Origin | None, data: WorkloadData
) -> tuple[Model, list[Finding]]:
    """Load the float model: `--reference`, or else a tuned model's original, or else the model itself."""
    path, findings = workload.reference, []
    if origin:
        path = path or next(filter(origin.is_in, origin.places(model.path)), None)
        findings = list(_tuned_findings(workload, origin, path))
    if path is None or path == workload.model:
        return model, findings
    file = ModelFile(path, model.graph.outputs if origin else workload.outputs)
    stated = (origin.pins if origin else {}) | workload.pin
    pins = {spec.name: stated[spec.name] for spec in file.inputs if spec.name in stated}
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
    return reference, findings


def _tuned_findings(workload: Workload, origin: Origin, path: Path | None) -> Iterator[Finding]:
    name = workload.model.name
    if path is None:
        fate = "has changed since" if origin.places(workload.model) else "is no longer there"
        yield Finding(
            "original-not-found",
            f"{name} was tuned from {Path(origin.path).name}, which {fate}. Scores are against the float "
            f"weights of {name} itself, and so differ from those against the original. Give it with "
            "--reference.",
        )
    elif workload.reference and not origin.is_in(path):
        yield Finding(
            "other-reference",
            f"Scores are against {shown(path)}, which is not the file that {name} was tuned from.",
        )
    else:
        yield Finding(
            "tuned-model", f"{name} is tuned. Scores are against its original, {shown(path)}.", "note"
        )
    if not build_files(workload.backends):
        yield Finding(
            "tuned-without-cfg",
            f"The weights of {name} were fitted for noe under the settings and calibration data of its cfg. "
            "Give the cfg as the TARGET.",
        )


def _describe(graph: Graph, name: str) -> str | None:
    spec = graph.specs.get(name)
    return f"{spec.dtype} {show_shape(spec.shape)}" if spec else None
