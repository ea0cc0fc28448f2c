"""Rewrites of LSTM, GRU and RNN nodes into the forms of PyTorch's exports, which alone pnnx knows."""

from collections.abc import Sequence

import numpy as np

from npubench.backends.ncnn.movement_rules import flip
from npubench.models.builder import GraphBuilder, Operand
from npubench.models.graph import Graph, Node

_DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_LENGTHS, _FIRST_STATE, _PEEPHOLES = 4, 5, 7


def recurrent(builder: GraphBuilder, graph: Graph, node: Node) -> Sequence[str] | None:
    """Rewrite a GRU, LSTM or RNN in a form that pnnx converts.

    pnnx needs every step's output to be read in one way, and either all final states or none.

    A constant state of two directions gets padding between them, which ncnn takes for the second one.
    """
    if not _has_a_layer(graph, node):
        return None
    readers = graph.consumers()
    states = [node.input(_FIRST_STATE + index) for index in range(2 if node.op == "LSTM" else 1)]
    is_read = [bool(name and readers[name]) or name in graph.outputs for name in node.outputs]
    direction = node.attributes.get("direction", "forward")
    is_padded = direction == "bidirectional" and any(name in graph.constants for name in states)
    if (
        is_read[0]
        and _is_flattened(graph, node)
        and direction != "reverse"
        and not (is_padded or node.input(_LENGTHS))
        and all(states) == any(states)
        and is_read[1:] in ([False] * (len(is_read) - 1), [all(states)] * len(states))
    ):
        return None

    steps, batch, _ = graph.specs[node.inputs[0]].shape
    count, _, size = graph.constants[node.inputs[2]].shape
    zeros = np.zeros((count, batch, size), np.float32)
    starts: list[Operand] = [graph.constants.get(name, name) if name else zeros for name in states]
    needs_cell = len(is_read) > 2 and is_read[2]
    if not needs_cell and not any(isinstance(start, str) or start.any() for start in starts):
        starts = []
    weights = [graph.constants[name] for name in node.inputs[1:_LENGTHS] if name]
    if direction == "forward" or (direction == "bidirectional" and all(isinstance(x, str) for x in starts)):
        joined, cell = _layer(builder, node, node.inputs[0], weights, starts, needs_cell)
    else:
        runs = []
        for index in range(count):
            is_backward = index == count - 1
            x = _reverse(builder, node.inputs[0], steps, batch) if is_backward else node.inputs[0]
            own = [
                _slice(builder, s, index, index + 1, 0) if isinstance(s, str) else np.take(s, [index], 0)
                for s in starts
            ]
            y, cell = _layer(builder, node, x, [each[index : index + 1] for each in weights], own, needs_cell)
            runs.append((_reverse(builder, y, steps, batch) if is_backward else y, cell))
        joined = builder.add("Concat", *(y for y, _ in runs), axis=2)
        cell = builder.add("Concat", *(cell for _, cell in runs), axis=0) if needs_cell else ""

    # The final hidden state is the output of each direction's last step.
    last_steps = {"forward": [steps - 1], "reverse": [0], "bidirectional": [steps - 1, 0]}[direction]
    finals = [
        _slice(builder, _slice(builder, joined, step, step + 1, 0), index * size, (index + 1) * size, 2)
        for index, step in enumerate(last_steps)
    ]
    every_step = builder.add(
        "Transpose", builder.reshape(joined, (steps, batch, count, size)), perm=[0, 2, 1, 3]
    )
    hidden = builder.add("Concat", *finals, axis=0)
    if not any(is_read[:2]):
        # pnnx knows the layer only by the nodes that read its steps, so they must stay in use.
        cell = _slice(builder, builder.add("Concat", cell, hidden, axis=0), 0, count, 0)
    return [every_step, hidden, cell][: len(node.outputs)]


def _has_a_layer(graph: Graph, node: Node) -> bool:
    """Whether ncnn's layer does this node's arithmetic."""
    attributes, lengths = node.attributes, node.input(_LENGTHS)
    steps = graph.specs[node.inputs[0]].shape[0]
    activations = {tuple(name.decode() for name in attributes.get("activations", ()))}
    return (
        all(name in graph.constants for name in node.inputs[1:_FIRST_STATE] if name)
        and not (lengths and (graph.constants[lengths] != steps).any())
        and not (node.input(_PEEPHOLES) or any(map(attributes.get, ("clip", "input_forget", "layout"))))
        and activations < {tuple(_DEFAULT_ACTIVATIONS[node.op] * count) for count in range(3)}
    )


def _is_flattened(graph: Graph, node: Node) -> bool:
    """Whether the directions' axis goes at once, by a Squeeze or by a Transpose and a Reshape."""
    readers = graph.consumers()
    after = readers[node.outputs[0]]
    if len(after) != 1 or node.outputs[0] in graph.outputs:
        return False
    steps, count, batch, size = graph.specs[node.outputs[0]].shape
    if after[0].op == "Squeeze":
        return np.array_equal(graph.constants.get(after[0].input(1), []), [1])
    last = readers[after[0].outputs[0]]
    return (
        after[0].attributes.get("perm") == [0, 2, 1, 3]
        and [each.op for each in last] == ["Reshape"]
        and graph.specs[last[0].outputs[0]].shape == (steps, batch, count * size)
    )


def _layer(
    builder: GraphBuilder,
    node: Node,
    x: str,
    weights: Sequence[Operand],
    starts: Sequence[Operand],
    needs_cell: bool,
) -> tuple[str, str]:
    """Every step's output with its directions side by side, and the final cell state if it is needed."""
    count, _, size = np.shape(weights[1])
    attributes = {"hidden_size": size, "direction": "forward" if count == 1 else "bidirectional"}
    if node.op == "GRU":
        attributes["linear_before_reset"] = node.attributes.get("linear_before_reset", 0)
    operands = [x, *weights, *[""] * (_FIRST_STATE - 1 - len(weights)), *starts] if starts else [x, *weights]
    y, cell = builder.add(node.op, *operands, **attributes), builder.fresh("cell") if needs_cell else ""
    if needs_cell:
        builder.graph.nodes[-1].outputs += [builder.fresh("hidden"), cell]
    return builder.reshape(builder.add("Transpose", y, perm=[0, 2, 1, 3]), (0, 0, -1)), cell


def _reverse(builder: GraphBuilder, x: str, steps: int, batch: int) -> str:
    """pnnx does not follow the batch axis through a Flip."""
    return builder.reshape(flip(builder, builder.reshape(x, (steps, -1)), 0), (steps, batch, -1))


def _slice(builder: GraphBuilder, x: str, start: int, end: int, axis: int) -> str:
    return builder.add("Slice", x, *np.array([[start], [end], [axis]], np.int64))
