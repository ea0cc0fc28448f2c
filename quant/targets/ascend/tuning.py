"""The nodes that Ascend must keep in float32 so that nothing overflows float16."""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace

from npubench.models.graph import Graph, Node, Tensors
from npubench.quant.targets.ascend.execution import Simulation
from npubench.quant.targets.ascend.layers import fused_layers
from npubench.quant.targets.ascend.lowering import lower
from npubench.quant.targets.ascend.precision import Precision
from npubench.quant.tuning.trials import Budget, Report


def remove_overflow(
    graph: Graph,
    given: Precision,
    samples: Sequence[Tensors],
    is_worse: Callable[[Precision], bool],
    threads: int,
    budget: Budget,
    report: Report,
) -> tuple[Precision, list[str]]:
    """The precision with more nodes kept, or else the one given, and the layers that still overflow under it.

    Saturation can hide an earlier fault, such as a divisor that underflowed to zero, which a kept node would
    turn into NaN. While the result `is_worse` than what was given, the nodes upstream are kept too.
    """
    tuned, depth = given, 1
    while True:
        start = budget.spent
        tuned, left = _keep_overflowing(graph, tuned, samples, threads, budget, report)
        if tuned == given or not is_worse(tuned):
            return tuned, left
        wider = _keeping(graph, tuned, _upstream(graph, tuned.keep - given.keep, depth))
        if wider == tuned or not budget.allows(budget.spent - start):
            return given, _in_order(graph, _overflows(graph, given, samples, threads)[0])
        tuned, depth = wider, 2 * depth


def selector(node: Node) -> str:
    """The node's line in a `--keep_dtype` file. A name that no line can hold gives way to its operator."""
    fits = node.name.isprintable() and node.name == node.name.strip()
    return node.name if fits else f"OpType::{node.op}"


def _keep_overflowing(
    graph: Graph,
    precision: Precision,
    samples: Sequence[Tensors],
    threads: int,
    budget: Budget,
    report: Report,
) -> tuple[Precision, list[str]]:
    """Only the first layer that overflows is kept at each turn: a saturated value can make later ones
    overflow that otherwise would not, and hides others that would."""
    suspects = list(samples)
    while True:
        report("Looking for overflow", 0, None)
        start = budget.spent
        layers, guilty = _overflows(graph, precision, suspects, threads)
        if not layers and len(suspects) < len(samples):
            layers, guilty = _overflows(graph, precision, samples, threads)
        found = _in_order(graph, layers)
        fresh = [name for name in found if name not in precision.keep]
        if not fresh or not budget.allows(budget.spent - start):
            return precision, found
        precision = _keeping(graph, precision, {fresh[0]})
        suspects = guilty[:1]


def _keeping(graph: Graph, precision: Precision, names: Set[str]) -> Precision:
    """With these nodes kept, the rest of their fused layers, and all that their lines select."""
    layers = fused_layers(graph, precision.plan(graph))
    fused = {node.name for x in layers if any(each.name in names for each in x.nodes) for node in x.nodes}
    lines = {selector(node) for node in graph.nodes if node.name in names or node.name in fused}
    kept = {node.name for node in graph.nodes if node.name in lines or f"OpType::{node.op}" in lines}
    return replace(precision, keep=precision.keep | kept)


def _upstream(graph: Graph, names: Set[str], depth: int) -> set[str]:
    """The nodes up to `depth` steps before these."""
    producers, found = graph.producers(), set(names)
    ring = [node for node in graph.nodes if node.name in names]
    for _ in range(depth):
        before = {producers[x].name: producers[x] for node in ring for x in node.reads if x in producers}
        if not (ring := [node for name, node in before.items() if name not in found]):
            break
        found.update(before)
    return found


def _in_order(graph: Graph, names: Set[str]) -> list[str]:
    return [node.name for node in graph.nodes if node.name in names]


def _overflows(
    graph: Graph, precision: Precision, samples: Sequence[Tensors], threads: int
) -> tuple[set[str], list[Tensors]]:
    simulation = Simulation(graph, precision, threads=threads)
    counts = [simulation.run(feeds)[1] for feeds in samples]
    weights = {name for name, count in lower(graph, precision).clipped_weights.items() if count}
    return weights.union(*counts), [feeds for feeds, own in zip(samples, counts, strict=True) if own]
