"""Exact rewrites of the nodes that pnnx is known to break."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from npubench.backends.ncnn import arithmetic_rules, movement_rules, window_rules
from npubench.findings import Finding, name_some
from npubench.models.builder import GraphBuilder
from npubench.models.graph import Graph, Node, TensorSpec
from npubench.models.serde import infer_specs

# Adds nodes that do the work of one, and gives their result. None leaves the node alone.
Rule = Callable[[GraphBuilder, Graph, Node], str | None]

_MOVES_VALUES = {"Expand", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def rewrite(graph: Graph) -> tuple[Graph, list[Finding]]:
    """Tensors keep their names."""
    graph = _with_float_inputs(graph)
    builder = GraphBuilder(graph.opset, reserved=[*graph.specs, *graph.producers()])
    nodes, changed = builder.graph.nodes, []
    for node in graph.nodes:
        start = len(nodes)
        is_static = all(name in graph.specs for name in (*node.reads, *node.outputs))
        if (
            node.op in _RULES
            and is_static
            and len(node.outputs) == 1
            and _RULES[node.op](builder, graph, node)
        ):
            nodes[-1].outputs = node.outputs
            nodes[start:] = [replace(new, name=node.name) for new in nodes[start:]]
            changed.append(node)
        else:
            nodes.append(node)
    graph = replace(graph, nodes=nodes, constants=graph.constants | builder.graph.constants)
    graph = without_idle_inputs(graph.computing(graph.outputs))
    if not changed:
        return graph, []
    labels = name_some([f"{node.name} ({node.op})" for node in changed])
    message = f"pnnx is not reliable on {labels} as written, so equivalent nodes were converted."
    finding = Finding("rewritten-for-pnnx", message, "note", tuple(node.name for node in changed))
    inferred = infer_specs(graph)
    return replace(inferred, specs=inferred.specs | graph.specs), [finding]


def without_idle_inputs(graph: Graph) -> Graph:
    """pnnx crashes on an input that nothing reads."""
    readers = graph.consumers()
    return replace(graph, inputs=[name for name in graph.inputs if name in readers or name in graph.outputs])


def _with_float_inputs(graph: Graph) -> Graph:
    """pnnx drops Casts, so an input that is only ever cast to float must arrive as float."""
    readers = graph.consumers()

    def before_casts(name: str) -> list[str] | None:
        tensors = [name]
        for node in readers[name]:
            if node.op == "Cast" and graph.specs[node.outputs[0]].is_float:
                continue
            moves = node.op in _MOVES_VALUES and name not in node.inputs[1:]
            if not moves or (further := before_casts(node.outputs[0])) is None:
                return None
            tensors += further
        return tensors

    floats = {
        tensor: TensorSpec(tensor, graph.specs[tensor].shape, np.dtype(np.float32))
        for name in graph.inputs
        if not graph.specs[name].is_float
        for tensor in before_casts(name) or ()
    }
    return replace(graph, specs=graph.specs | floats)


_RULES: dict[str, Rule] = {
    "AveragePool": window_rules.average_pool,
    "Conv": window_rules.explicit_pads,
    "ConvTranspose": window_rules.conv_transpose,
    "MaxPool": window_rules.explicit_pads,
    "Resize": window_rules.resize,
    "DepthToSpace": movement_rules.depth_to_space,
    "Gather": movement_rules.gather,
    "Identity": movement_rules.identity,
    "Pad": movement_rules.pad,
    "Reshape": movement_rules.shuffle,
    "Slice": movement_rules.strided_slice,
    "SpaceToDepth": movement_rules.space_to_depth,
    "Tile": movement_rules.tile,
    "Transpose": movement_rules.transpose,
    "Gemm": arithmetic_rules.gemm,
    "LpNormalization": arithmetic_rules.lp_normalization,
    "Mean": arithmetic_rules.mean,
    "Softsign": arithmetic_rules.softsign,
    **dict.fromkeys(["Max", "Min"], arithmetic_rules.pairwise),
    **dict.fromkeys(["ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum"], arithmetic_rules.reduction),
}
