"""Bringing a graph to the one form that every backend starts from."""

from dataclasses import replace

import numpy as np

from npubench.models.batch_norm import fold_batch_norms
from npubench.models.data.synthetic import RandomDataset
from npubench.models.executor import Executor
from npubench.models.folding import fold_constants
from npubench.models.graph import Graph, TensorSpec
from npubench.models.opset import OLDEST_OPSET, lift_opset
from npubench.models.serde import infer_specs
from npubench.models.tidying import (
    name_nodes,
    produce_constant_outputs,
    remove_pass_throughs,
    split_shared_weights,
)

_SHAPED_BY_DATA = ("NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "If")


def normalise(source: Graph) -> tuple[Graph, bool]:
    """The normal form of a graph with static inputs, and whether it took more than renaming and BatchNorms.

    Nothing else is fused or dropped, so that the simulators see the layers that a vendor's parser sees.
    """
    nodes = [
        replace(node, inputs=list(node.inputs), attributes=dict(node.attributes)) for node in source.nodes
    ]
    tidy = replace(source, nodes=nodes, constants=dict(source.constants))
    remove_pass_throughs(tidy)
    tidy = infer_specs(tidy.computing(tidy.outputs))
    graph = fold_constants(tidy)
    if graph.opset < OLDEST_OPSET:
        graph = fold_constants(lift_opset(graph))
    rewritten = graph is not tidy
    fold_batch_norms(graph)
    split_shared_weights(graph)
    produce_constant_outputs(graph)
    name_nodes(graph)
    graph = graph.computing(graph.outputs)
    computed = (*graph.inputs, *graph.producers())
    specs = {name: graph.specs[name] for name in computed if name in graph.specs}
    graph.specs = specs | {
        name: TensorSpec(name, each.shape, each.dtype) for name, each in graph.constants.items()
    }
    _measure_missing_specs(graph)
    return graph, rewritten


def _measure_missing_specs(graph: Graph) -> None:
    """ONNX cannot infer past an operator of ONNX Runtime's own, so those shapes come from a run."""
    measurable: dict[str, None] = {}
    for node in graph.nodes:
        reads_measured = any(name in measurable for name in node.reads)
        reads_static = all(name in graph.specs or name in measurable for name in node.reads)
        if reads_static and (node.domain or reads_measured) and node.op not in _SHAPED_BY_DATA:
            measurable |= dict.fromkeys(name for name in node.outputs if name and name not in graph.specs)
    if measurable:
        feeds = next(iter(RandomDataset(graph.input_specs))).feeds
        for name, value in Executor(graph.computing(measurable), optimise=False).run(feeds).items():
            if isinstance(value, np.ndarray):
                graph.specs[name] = TensorSpec(name, value.shape, value.dtype)
