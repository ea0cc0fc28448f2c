"""Converting a model with pnnx, and refusing a conversion that cannot be trusted."""

from bisect import bisect_left
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from npubench.backends.ncnn.binding import Binding, Port
from npubench.backends.ncnn.matching import match_blobs
from npubench.backends.ncnn.parity import find_difference
from npubench.backends.ncnn.pnnx import Outcome, run_pnnx
from npubench.backends.ncnn.rewrites import rewrite, without_idle_inputs
from npubench.backends.ncnn.source import write_source
from npubench.errors import BackendError, UnsupportedError
from npubench.findings import Finding, name_some
from npubench.models.graph import Graph, Node, Tensors, TensorSpec


def convert(
    original: Graph, probes: list[Tensors], folder: Path, fp16_weights: bool, threads: int
) -> tuple[Binding, list[Finding]]:
    graph, findings = rewrite(original)
    aliases = write_source(graph, folder)
    outcome = run_pnnx(folder)
    if outcome.fault:
        node = _first_unconvertible(graph, outcome.fault)
        raise UnsupportedError(f"pnnx {outcome.fault} at node {node.name!r} ({node.op}).{_quote(outcome)}")
    binding = Binding(
        inputs=_ports(graph.input_specs, "in", outcome),
        outputs=_ports([graph.specs[name] for name in graph.outputs], "out", outcome),
        aliases=aliases,
    )
    if difference := find_difference(original, probes, folder, binding, threads):
        suspect = _first_unmatched(graph, set(match_blobs(folder, binding, threads, probes[0])))
        where = f" from node {suspect.name!r} ({suspect.op}) on" if suspect else ""
        raise UnsupportedError(
            f"pnnx's conversion computes something else than the model{where}. {difference}{_quote(outcome)}"
        )
    if fp16_weights and (fault := run_pnnx(folder, fp16_weights=True).fault):
        raise BackendError(f"pnnx {fault} when asked for fp16 weights.")
    if outcome.warnings:
        message = f"The conversion agrees with the model in float32.{_quote(outcome)}"
        findings.append(Finding("converter-warning", message))
    return binding, findings


def _ports(specs: list[TensorSpec], prefix: str, outcome: Outcome) -> list[Port]:
    blobs = {f"{prefix}{index}": spec for index, spec in enumerate(specs)}
    return [Port.of(spec, blob, outcome.batch_axes.get(blob)) for blob, spec in blobs.items()]


def _first_unconvertible(graph: Graph, fault: str) -> Node:
    """The last node of the shortest start of the graph that has the same fault."""

    def has_fault(last: int) -> bool:
        start = replace(graph, nodes=graph.nodes[: last + 1])
        readers = start.consumers()
        ends = [name for name in start.producers() if name not in readers and name in graph.specs]
        start = without_idle_inputs(start.computing(ends))
        with TemporaryDirectory() as folder:
            write_source(start, Path(folder))
            return run_pnnx(Path(folder)).fault == fault

    return graph.nodes[bisect_left(range(len(graph.nodes) - 1), True, key=has_fault)]


def _first_unmatched(graph: Graph, matched: set[str]) -> Node | None:
    """The first node that leads to no tensor which ncnn gets right."""
    sound = {node.name for node in graph.computing(matched).nodes}
    return next((node for node in graph.nodes if node.name not in sound), None)


def _quote(outcome: Outcome) -> str:
    return f" pnnx warned: {name_some(outcome.warnings)}." if outcome.warnings else ""
