"""From a loaded model to an `.om` file."""

from collections.abc import Collection, Iterable
from pathlib import Path

from npubench.backends.ascend.atc.interface import input_ports, output_ports
from npubench.backends.ascend.atc.precision import folded_selectors, read_precision
from npubench.backends.ascend.header import Gear, Header
from npubench.backends.ascend.om import OmWriter
from npubench.backends.ascend.options import AscendOptions
from npubench.findings import Finding, name_some
from npubench.models.graph import Graph
from npubench.models.model import Model
from npubench.models.serde import to_proto
from npubench.quant.targets.ascend.lowering import lower
from npubench.quant.targets.ascend.operators import selects
from npubench.quant.targets.ascend.precision import Precision


def compile_om(
    models: Iterable[tuple[tuple[int, ...], Model]],
    options: AscendOptions,
    path: Path,
    half_inputs: Collection[str] = (),
) -> tuple[Header, tuple[Finding, ...]]:
    """Write an `.om`, and give its header and findings.

    `models` gives each gear's key and the model at that size; a static model has one, with the key ().

    `half_inputs` are those that were fp16 in the file, before loading lifted them.
    """
    writer = OmWriter()
    findings: dict[str, Finding] = {}
    for key, model in models:
        graph, folded = model.graph, _folded_keeps(options.keep_dtype, model)
        inputs = input_ports(graph, options, len(key) == 2, half_inputs)
        gear = Gear(key, inputs, output_ports(graph, options.output_type))
        precision = read_precision(options, graph)
        lowered = lower(graph, precision)
        writer.add(gear, to_proto(lowered.graph))
        found = (folded, _clipped_weights(lowered.clipped_weights), missing_kernels(graph, precision))
        findings |= {finding.code: finding for finding in found if finding}
    return writer.write(path, options.soc_version, options.overflow), tuple(findings.values())


def _folded_keeps(path: Path | None, model: Model) -> Finding | None:
    lines = folded_selectors(path, model) if path else []
    if not lines:
        return None
    message = (
        f"keep_dtype has no effect on {name_some(lines)}, which became part of a weight or of another node. "
        "List that node instead."
    )
    return Finding("keep-dtype-folded", message)


def _clipped_weights(counts: dict[str, int]) -> Finding | None:
    if not counts:
        return None
    message = (
        f"{sum(counts.values())} constant values of {name_some(list(counts))} do not fit fp16, whose largest "
        "value is 65504. Rescale them, or list those nodes in a keep_dtype file."
    )
    return Finding("weight-overflow", message, layers=tuple(counts))


def missing_kernels(graph: Graph, precision: Precision) -> Finding | None:
    """A finding for the nodes kept in fp32 that the chip's AI Core cannot run so."""
    plan = precision.plan(graph)
    names = [
        node.name
        for node in graph.nodes
        if not plan[node.name].reads_fp16
        and precision.lacks_kernel(node)
        and not selects(node)
        and any(graph.specs[name].is_float for name in node.outputs if name in graph.specs)
    ]
    if not names:
        return None
    message = (
        f"{precision.soc.name} has no fp32 kernel on its AI Core for {name_some(names)}. They are "
        "simulated in fp32, but ATC may move them to the much slower AI CPU, or refuse them."
    )
    return Finding("no-fp32-kernel", message, layers=tuple(names))
