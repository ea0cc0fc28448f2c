"""Making a pool's inferred size the size that it really has."""

from dataclasses import replace
from typing import Any

import numpy as np

from npubench.models.graph import Graph, Node
from npubench.models.serde import infer_specs


def settle_pool_sizes(graph: Graph) -> Graph:
    """With `ceil_mode`, runtimes drop a last window that starts in the padding, but before opset 22 ONNX's
    shape inference counts it. Such a pool gets equivalent attributes on which both agree.
    """
    if not any(node.attributes.get("ceil_mode") for node in graph.nodes):
        return graph
    graph = infer_specs(replace(graph, nodes=list(graph.nodes)))
    for index, node in enumerate(graph.nodes):
        if changes := _changes(node, graph):
            graph.nodes[index] = replace(node, attributes=node.attributes | changes)
            graph = infer_specs(graph)
    return graph


def _changes(node: Node, graph: Graph) -> dict[str, Any]:
    attributes = node.attributes
    if not attributes.get("ceil_mode") or attributes.get("auto_pad", "NOTSET") != "NOTSET":
        return {}
    if node.inputs[0] not in graph.specs or node.outputs[0] not in graph.specs:
        return {}
    size, inferred = (np.array(graph.specs[name].shape[2:]) for name in (node.inputs[0], node.outputs[0]))
    before, after = np.reshape(attributes.get("pads", [0] * 2 * len(size)), (2, -1))
    strides = np.array(attributes.get("strides", 1))
    window = (np.array(attributes["kernel_shape"]) - 1) * attributes.get("dilations", 1) + 1
    dropped = (inferred - 1) * strides >= before + size
    if not dropped.any():
        return {}
    needed_after = (inferred - dropped - 1) * strides + window - before - size
    if (needed_after <= after).all():
        return {"ceil_mode": 0}
    return {"pads": [*before.tolist(), *np.where(dropped, needed_after.clip(0), after).tolist()]}
