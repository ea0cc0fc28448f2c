"""Exact rewrites of the nodes that pnnx is known to break."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from npubench.backends.ncnn import arithmetic_rules, movement_rules, recurrent_rules, window_rules
from npubench.errors import UnsupportedError
from npubench.findings import Finding, name_some
from npubench.models.builder import GraphBuilder
from npubench.models.downgrade import downgrade, renamed
from npubench.models.graph import Graph, Node, TensorSpec
from npubench.models.serde import infer_specs

# Adds nodes that do the work of one, and gives their result or results. None leaves the node alone.
Rule = Callable[[GraphBuilder, Graph, Node], str | Sequence[str] | None]

# The last before reductions took their axes as an input. pnnx lacks many operators that came later.
_BEST_OPSET = 17
_RECURRENT = ("GRU", "LSTM", "RNN")
_MOVES_VALUES = {"Expand", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def rewrite(graph: Graph, thorough: bool = False) -> tuple[Graph, list[Finding]]:
    """The graph with equivalents for the nodes that pnnx breaks, and a finding that lists them.

    Tensors keep their names, but for an output that is an input. `thorough` costs layers, so it is for a
    model that fails without.
    """
    graph, changed = _at_best_opset(graph) if thorough else (graph, {})
    graph = _with_own_outputs(with_float_inputs(graph))
    for rules in (_RULES, _THOROUGH_RULES) if thorough else (_RULES,):
        graph, more = _apply(rules, graph)
        changed = more | changed
    if not changed:
        return graph, []
    labels = name_some([f"{name} ({op})" for name, op in changed.items()])
    message = (
        f"pnnx is not reliable on {labels} as written, so equivalent nodes were converted. Deploy the files "
        "that `bench export --backend ncnn` writes, not those of your own pnnx run."
    )
    return graph, [Finding("rewritten-for-pnnx", message, "note", tuple(changed))]


def _at_best_opset(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """Also gives the operator of each node that reads differently there."""
    try:
        older, origins = downgrade(graph, _BEST_OPSET)
    except UnsupportedError:
        return graph, {}
    older = replace(
        older, nodes=[replace(node, name=origins.get(node.name, node.name)) for node in older.nodes]
    )
    forms = {node.name: (node.op, node.reads) for node in older.nodes}
    changed = {node.name: node.op for node in graph.nodes if forms.get(node.name) != (node.op, node.reads)}
    return older, changed


def _with_own_outputs(graph: Graph) -> Graph:
    """An output that is itself an input goes through an Identity, which has a rule."""
    builder = GraphBuilder(graph.opset, reserved=[*graph.specs, *graph.names()])
    copies = {x: builder.add("Identity", x, name=f"output {x}") for x in graph.outputs if x in graph.inputs}
    specs = graph.specs | {copy: replace(graph.specs[x], name=copy) for x, copy in copies.items()}
    outputs = [copies.get(name, name) for name in graph.outputs]
    return replace(graph, nodes=builder.graph.nodes + graph.nodes, outputs=outputs, specs=specs)


def _apply(rules: dict[str, Rule], graph: Graph) -> tuple[Graph, dict[str, str]]:
    """Also gives the operator of each node that was rewritten. The new nodes take that node's name."""
    builder = GraphBuilder(graph.opset, reserved=[*graph.specs, *graph.names()])
    nodes, changed = builder.graph.nodes, {}
    for node in graph.nodes:
        start = len(nodes)
        is_static = all(name in graph.specs for name in (*node.reads, *node.outputs) if name)
        rule = rules.get(node.op) if is_static and not node.domain else None
        found = rule(builder, graph, node) if rule else None
        results = [found] if isinstance(found, str) else found or []
        if len(results) == len(node.outputs):
            names = {new: old for new, old in zip(results, node.outputs, strict=True) if new and old}
            nodes[start:] = [renamed(new, node.name, names) for new in nodes[start:]]
            changed[node.name] = node.op
        else:
            nodes[start:] = [node]
    graph = replace(graph, nodes=nodes, constants=graph.constants | builder.graph.constants)
    graph = _without_idle_inputs(graph.subgraph(graph.outputs))
    return replace(graph, specs=infer_specs(graph).specs | graph.specs) if changed else graph, changed


def _without_idle_inputs(graph: Graph) -> Graph:
    """pnnx crashes on an input that nothing reads."""
    readers = graph.consumers()
    return replace(graph, inputs=[name for name in graph.inputs if name in readers or name in graph.outputs])


def with_float_inputs(graph: Graph) -> Graph:
    """The graph with float in place of the integer inputs that it only casts.

    pnnx drops Casts, so an input that is only ever cast to float must arrive as float.
    """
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
    "Split": movement_rules.split,
    "Squeeze": movement_rules.unbind,
    "Tile": movement_rules.tile,
    "Transpose": movement_rules.transpose,
    "Gemm": arithmetic_rules.gemm,
    "LpNormalization": arithmetic_rules.lp_normalization,
    "Mean": arithmetic_rules.mean,
    "Softsign": arithmetic_rules.softsign,
    "Where": arithmetic_rules.softmax_guard,
    **dict.fromkeys(_RECURRENT, recurrent_rules.recurrent),
    **dict.fromkeys(["Max", "Min"], arithmetic_rules.pairwise),
    **dict.fromkeys(["ReduceMax", "ReduceMin"], arithmetic_rules.axis_by_axis),
    **dict.fromkeys(["ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum"], arithmetic_rules.reduction),
}
_THOROUGH_RULES: dict[str, Rule] = {
    "Pow": arithmetic_rules.power,
    "Softplus": arithmetic_rules.softplus,
    "Expand": movement_rules.first_axis,
    **dict.fromkeys(
        [*movement_rules.ALONG_ONE_AXIS, *movement_rules.ALONG_SOME_AXES], movement_rules.first_axis
    ),
    **dict.fromkeys(_RECURRENT, movement_rules.steps),
}
