"""Making ONNX's shape inference and ONNX Runtime agree on a pool's size."""

from dataclasses import replace
from typing import Any

import numpy as np

from npubench.models.graph import Array, Graph, Node
from npubench.models.serde import infer_specs

_POOLS = ("MaxPool", "AveragePool", "LpPool")


def with_explicit_pads(node: Node, graph: Graph) -> dict[str, Any]:
    """A convolution's or pool's attributes, with the `pads` that an `auto_pad` of SAME stands for."""
    attributes = dict(node.attributes)
    if _is_same(node):
        total = _same_padding(node, graph).clip(0)
        begins = total // 2 if attributes.pop("auto_pad") == "SAME_UPPER" else total - total // 2
        attributes.pop("ceil_mode", None)
        attributes["pads"] = [*begins.tolist(), *(total - begins).tolist()]
    return attributes


def spell_out_pools(graph: Graph) -> tuple[Graph, list[str]]:
    """ONNX Runtime gets SAME padding wrong for a pool that is dilated, or that strides past its window. These
    get the padding that ONNX defines, and their names are returned."""
    if not any(node.op in _POOLS and _is_same(node) for node in graph.nodes):
        return graph, []
    graph = infer_specs(replace(graph, nodes=list(graph.nodes)))
    names = []
    for index, node in enumerate(graph.nodes):
        if node.op in _POOLS and _is_same(node) and node.inputs[0] in graph.specs:
            is_dilated = max(node.attributes.get("dilations", [1])) > 1
            if is_dilated or _same_padding(node, graph).min() < 0:
                graph.nodes[index] = replace(node, attributes=with_explicit_pads(node, graph))
                names.append(node.name)
    return graph, names


def _is_same(node: Node) -> bool:
    return node.attributes.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _same_padding(node: Node, graph: Graph) -> Array:
    """For each axis; negative where the last window ends early."""
    sizes = np.array(graph.specs[node.inputs[0]].shape[2:])
    kernel = np.array(node.attributes.get("kernel_shape") or graph.specs[node.inputs[1]].shape[2:])
    window = (kernel - 1) * node.attributes.get("dilations", 1) + 1
    total: Array = window - 1 - (sizes - 1) % node.attributes.get("strides", 1)
    return total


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
