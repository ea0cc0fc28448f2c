"""Bringing a graph to the one form that every backend starts from."""

from dataclasses import replace

from npubench.models import limits
from npubench.models.batch_norm import fold_batch_norms
from npubench.models.folding import fold_constants
from npubench.models.graph import Graph, TensorSpec
from npubench.models.measuring import measure_missing_specs
from npubench.models.opset import OLDEST_OPSET, lift_opset
from npubench.models.serde import infer_specs
from npubench.models.sizes import check_constants, check_tensors, constant_bytes
from npubench.models.tidying import (
    name_first_outputs,
    name_nodes,
    produce_constant_outputs,
    remove_pass_throughs,
    shared_weight_bytes,
    split_shared_weights,
)


def normalise(source: Graph) -> tuple[Graph, bool]:
    """The normal form of a graph with static inputs, and whether it took more than renaming and BatchNorms.

    Nothing else is fused or dropped, so that the simulators see the layers that a vendor's parser sees.
    """
    nodes = [
        replace(node, inputs=list(node.inputs), attributes=dict(node.attributes)) for node in source.nodes
    ]
    tidy = replace(source, nodes=nodes, constants=dict(source.constants))
    remove_pass_throughs(tidy)
    tidy = tidy.subgraph(tidy.outputs)
    name_first_outputs(tidy)
    tidy = infer_specs(tidy)
    stored = constant_bytes(source)
    most_bytes = min(
        limits.COMPUTED_BYTES + limits.COMPUTED_BYTES_PER_STORED_BYTE * stored, limits.MODEL_BYTES
    )
    graph = fold_constants(tidy, most_bytes)
    if graph.opset < OLDEST_OPSET:
        graph = fold_constants(lift_opset(graph), most_bytes)
    graph = measure_missing_specs(graph)
    rewritten = graph is not tidy
    check_tensors(graph)
    check_constants(constant_bytes(graph) + shared_weight_bytes(graph), limits.MODEL_BYTES)
    fold_batch_norms(graph)
    split_shared_weights(graph)
    produce_constant_outputs(graph)
    name_nodes(graph)
    graph = graph.subgraph(graph.outputs)
    computed = (*graph.inputs, *graph.producers())
    specs = {name: graph.specs[name] for name in computed if name in graph.specs}
    graph.specs = specs | {
        name: TensorSpec(name, each.shape, each.dtype) for name, each in graph.constants.items()
    }
    return graph, rewritten
