"""Sizing the analysis to the model by counting, so that a result never depends on the machine's speed."""

from npubench.models.graph import Graph
from npubench.quant.core.work import multiply_accumulates

# What storing a value, and starting a node, cost in multiply-accumulates.
_WORK_OF_A_VALUE = 20
_WORK_OF_A_NODE = 1e6


def float_work(graph: Graph) -> float:
    """Of one inference, in multiply-accumulates."""
    values = sum(graph.specs[name].size for name in graph.producers() if name in graph.specs)
    products = sum(multiply_accumulates(node, graph) for node in graph.nodes)
    return products + _WORK_OF_A_VALUE * values + _WORK_OF_A_NODE * (len(graph.nodes) + 1)
