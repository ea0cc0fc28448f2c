"""Rewrites of the nodes that work along the axis which pnnx took for the batch.

ncnn runs each layer on one item of the batch at a time, and only its Reshape moves values between items.
"""

from collections.abc import Sequence

import numpy as np

from npubench.backends.ncnn.binding import MOST_AXES
from npubench.models.builder import GraphBuilder
from npubench.models.graph import Graph, Node

#: Each operator's default `axis`.
ALONG_ONE_AXIS = {"Concat": 0, "Gather": 0, "LogSoftmax": -1, "Softmax": -1, "Split": 0}
#: The position of each operator's input of axes.
ALONG_SOME_AXES = {
    "CumSum": 1,
    "Slice": 3,
    **{f"Reduce{kind}": 1 for kind in ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum")},
}


def first_axis(builder: GraphBuilder, graph: Graph, node: Node) -> Sequence[str] | None:
    """A node that works along the first axis gets tensors in which pnnx sees no batch."""
    data = node.inputs if node.op == "Concat" else node.inputs[:1]
    before, after = graph.specs[data[0]].shape, graph.specs[node.outputs[0]].shape
    if node.op in ALONG_ONE_AXIS:
        axes = node.attributes.get("axis", ALONG_ONE_AXIS[node.op])
    elif node.op in ALONG_SOME_AXES:
        axes = graph.constants.get(node.input(ALONG_SOME_AXES[node.op]), node.attributes.get("axes", 0))
    else:
        axes = [] if before[:1] == after[:1] else 0
    if (
        not 1 < len(before) < MOST_AXES
        or graph.constants.keys() >= set(data)
        or np.mod(axes, len(before)).all()
    ):
        return None
    hidden = [x if x in graph.constants else hide_batch(builder, x, graph.specs[x].shape) for x in data]
    results = builder.copy(node, [*hidden, *node.inputs[len(data) :]])
    return [hide_batch(builder, x, graph.specs[y].shape) for x, y in zip(results, node.outputs, strict=True)]


def steps(builder: GraphBuilder, graph: Graph, node: Node) -> Sequence[str] | None:
    """The steps of a recurrent layer may be the batch of the layers before it."""
    x = hide_batch(builder, node.inputs[0], graph.specs[node.inputs[0]].shape)
    return builder.copy(node, [x, *node.inputs[1:]])


def hide_batch(builder: GraphBuilder, x: str, shape: Sequence[int]) -> str:
    """`x` again. pnnx loses the batch in a flat tensor, and would fuse Reshapes with nothing between them."""
    return builder.reshape(builder.add("Neg", builder.add("Neg", builder.reshape(x, [-1]))), shape)
