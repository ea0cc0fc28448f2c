"""The nodes that Ascend must keep in float32 so that nothing overflows float16."""

from collections.abc import Sequence
from dataclasses import replace

from npubench.models.graph import Graph, Tensors
from npubench.quant.targets.ascend.execution import Simulation
from npubench.quant.targets.ascend.layers import fused_layers
from npubench.quant.targets.ascend.lowering import lower
from npubench.quant.targets.ascend.precision import Precision
from npubench.quant.tuning.trials import Budget, Report


def remove_overflow(
    graph: Graph,
    precision: Precision,
    samples: Sequence[Tensors],
    threads: int,
    budget: Budget,
    report: Report,
) -> tuple[Precision, list[str]]:
    """The precision with more nodes kept, and the layers that still overflow under it.

    Only the first layer that overflows is kept at each turn: a saturated value can make later ones overflow
    that otherwise would not, and hides others that would.
    """
    position = {node.name: index for index, node in enumerate(graph.nodes)}
    suspects = list(samples)
    while True:
        report("Looking for overflow", 0, None)
        start = budget.spent
        layers, guilty = _overflows(graph, precision, suspects, threads)
        if not layers and len(suspects) < len(samples):
            layers, guilty = _overflows(graph, precision, samples, threads)
        found = sorted(layers, key=position.__getitem__)
        fresh = [name for name in found if name not in precision.keep]
        if not fresh or not budget.allows(budget.spent - start):
            return precision, found
        members = {layer.name: layer.nodes for layer in fused_layers(graph, precision.plan(graph))}
        nodes = members.get(fresh[0], [graph.nodes[position[fresh[0]]]])
        precision = replace(precision, keep=precision.keep | {node.name for node in nodes})
        suspects = guilty[:1]


def _overflows(
    graph: Graph, precision: Precision, samples: Sequence[Tensors], threads: int
) -> tuple[set[str], list[Tensors]]:
    simulation = Simulation(graph, precision, threads=threads)
    counts = [simulation.run(feeds)[1] for feeds in samples]
    weights = {name for name, count in lower(graph, precision).clipped_weights.items() if count}
    return weights.union(*counts), [feeds for feeds, own in zip(samples, counts, strict=True) if own]
