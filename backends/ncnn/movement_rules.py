"""Rewrites of the nodes that only move values, or that work along the axis which pnnx took for the batch."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from npubench.backends.ncnn.binding import MOST_AXES
from npubench.models.builder import GraphBuilder
from npubench.models.graph import Graph, Node

_MOST_PICKED = 64
# pnnx runs a model once, with 7 for every integer input.
_TRIAL_ROWS = 8
# The orders that pnnx gives a layer of their own, each with the axes of its square block.
_PIXEL_SHUFFLES = {(0, 1, 4, 2, 5, 3): (2, 3), (0, 1, 3, 5, 2, 4): (3, 5)}
#: Each operator's default `axis`.
ALONG_ONE_AXIS = {"Concat": 0, "Gather": 0, "LogSoftmax": -1, "Softmax": -1, "Split": 0}
#: The position of each operator's input of axes.
ALONG_SOME_AXES = {
    "CumSum": 1,
    "Slice": 3,
    **{f"Reduce{kind}": 1 for kind in ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum")},
}


def tile(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a Tile as Concats and an Expand."""
    x, shape = node.inputs[0], graph.specs[node.inputs[0]].shape
    target = graph.specs[node.outputs[0]].shape
    for axis, (size, tiled) in enumerate(zip(shape, target, strict=True)):
        if 1 < size < tiled:
            x = builder.add("Concat", *[x] * (tiled // size), axis=axis)
    return builder.add("Expand", x, np.array(target, np.int64))


def strided_slice(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a Slice with steps.

    Steps over height and width become a pooling of single pixels, and any other steps a pick.
    """
    if len(node.inputs) < 5 or not graph.constants.keys() >= set(node.inputs[1:]):
        return None
    x, shape = node.inputs[0], graph.specs[node.inputs[0]].shape
    starts, ends, axes, steps = (graph.constants[name] for name in node.inputs[1:])
    strides = np.ones(len(shape), np.int64)
    strides[axes] = steps
    if (steps == 1).all():
        return None
    if len(shape) == 4 and strides.min() > 0 and strides[:2].max() == 1:
        window = builder.add("Slice", *node.inputs[:4])
        return builder.add("MaxPool", window, kernel_shape=[1, 1], strides=strides[2:].tolist())
    if len(axes) > 1:
        return None
    positions = range(shape[axes[0]])[starts[0] : ends[0] : steps[0]]
    if positions == range(shape[axes[0]])[::-1]:
        return flip(builder, x, axes[0])
    return _pick(builder, x, axes[0], positions)


def flip(builder: GraphBuilder, x: str, axis: int) -> str:
    """The one spelling that pnnx turns into ncnn's Flip."""
    return builder.add("Slice", x, *np.array([[-1], [-np.iinfo(np.int64).max], [axis], [-1]], np.int64))


def depth_to_space(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a DepthToSpace in the CRD mode, which is ncnn's PixelShuffle."""
    if node.attributes.get("mode") == "CRD":
        return None
    shape, block = graph.specs[node.inputs[0]].shape, node.attributes["blocksize"]
    groups = builder.reshape(node.inputs[0], (shape[0], block**2, -1, shape[2] * shape[3]))
    reordered = builder.reshape(builder.add("Transpose", groups, perm=[0, 2, 1, 3]), shape)
    return builder.add("DepthToSpace", reordered, blocksize=block, mode="CRD")


def transpose(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Spell out a Transpose's default order."""
    if "perm" in node.attributes:
        return None
    rank = len(graph.specs[node.inputs[0]].shape)
    return builder.add("Transpose", node.inputs[0], perm=list(reversed(range(rank))))


def space_to_depth(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a SpaceToDepth as a strided pick for each offset.

    pnnx takes it for PyTorch's PixelUnshuffle, which orders the channels differently.
    """
    block, ends = node.attributes["blocksize"], np.array(graph.specs[node.inputs[0]].shape[2:])
    parts = []
    for offset in np.ndindex(block, block):
        window = builder.add("Slice", node.inputs[0], np.array(offset), ends, np.array([2, 3]))
        parts.append(builder.add("MaxPool", window, kernel_shape=[1, 1], strides=[block] * 2))
    return builder.add("Concat", *parts, axis=1)


def _embedding(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """pnnx sees an embedding only where the axis goes unsaid, and crashes on a short table."""
    table = graph.constants[node.inputs[0]]
    if node.attributes.get("axis", 0) != 0 or ("axis" not in node.attributes and len(table) >= _TRIAL_ROWS):
        return None
    padded = np.resize(table, (max(len(table), _TRIAL_ROWS), *table.shape[1:]))
    return builder.add("Gather", padded, node.inputs[1])


def gather(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a Gather as an embedding or as Slices.

    Of a list of indices, as in a swap of RGB for BGR, pnnx keeps only the first.
    """
    if node.inputs[0] in graph.constants:
        return _embedding(builder, graph, node)
    indices, axis = graph.constants.get(node.inputs[1]), node.attributes.get("axis", 0)
    if indices is None:
        return None
    if indices.ndim > 1:
        positions = (indices.ravel() % graph.specs[node.inputs[0]].shape[axis]).tolist()
        picked = _pick(builder, node.inputs[0], axis, positions)
        return picked and builder.reshape(picked, graph.specs[node.outputs[0]].shape)
    if indices.ndim == 0:
        if axis == 0 and graph.specs[node.inputs[0]].shape[0] == 1:
            return builder.reshape(node.inputs[0], graph.specs[node.outputs[0]].shape)
        return None if "axis" in node.attributes else builder.add(node.op, *node.inputs, axis=0)
    return _pick(builder, node.inputs[0], axis, (indices % graph.specs[node.inputs[0]].shape[axis]).tolist())


def _pick(builder: GraphBuilder, x: str, axis: int, positions: Sequence[int]) -> str | None:
    """A Slice for each run of neighbours."""
    runs = np.split(np.array(positions), np.flatnonzero(np.diff(positions) != 1) + 1)
    if not positions or len(runs) > _MOST_PICKED:
        return None
    parts = [builder.add("Slice", x, *np.array([run[:1], run[-1:] + 1, [axis]], np.int64)) for run in runs]
    return builder.add("Concat", *parts, axis=int(axis))


def unbind(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Attention's stacked query, key and value, taken apart by a Transpose, a Slice and a Squeeze.

    pnnx loses the batch axis among the five, so the part is picked before it is turned.
    """
    cut = _producer(graph, node.inputs[0], "Slice", MOST_AXES)
    turn = cut and _producer(graph, cut.inputs[0], "Transpose", MOST_AXES)
    if not cut or not turn or not graph.constants.keys() >= {*cut.inputs[1:], cut.input(3), node.input(1)}:
        return None
    axes, start = graph.constants[cut.inputs[3]], graph.constants[cut.inputs[1]]
    if "perm" not in turn.attributes or not axes.tolist() == graph.constants[node.inputs[1]].tolist() == [0]:
        return None
    axis, *others = turn.attributes["perm"]
    position = range(graph.specs[turn.inputs[0]].shape[axis])[start[0] :][0]
    part = builder.add("Gather", turn.inputs[0], np.int64(position), axis=axis)
    return builder.add("Transpose", part, perm=[each - (each > axis) for each in others])


def split(builder: GraphBuilder, graph: Graph, node: Node) -> Sequence[str] | None:
    """Spell out a Split's sizes. Without sizes, pnnx writes a layer that crashes ncnn."""
    if node.input(1):
        return None
    axis = node.attributes.get("axis", 0)
    sizes = np.array([graph.specs[name].shape[axis] for name in node.outputs], np.int64)
    return builder.copy(replace(node, attributes={"axis": axis}), [node.inputs[0], sizes])


def pad(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Spell out a Pad's default mode. pnnx knows a Pad only with its mode spelled out."""
    return None if "mode" in node.attributes else builder.add(node.op, *node.inputs, mode="constant")


def shuffle(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Reshape, Transpose and Reshape over more axes than a blob has, as in cutting an image into
    patches. The axes are brought forward one run at a time, which needs only four."""
    turn = _producer(graph, node.inputs[0], "Transpose", MOST_AXES + 1)
    cut = turn and _producer(graph, turn.inputs[0], "Reshape", MOST_AXES + 1)
    if not turn or not cut or "perm" not in turn.attributes:
        return None
    x, sizes = cut.inputs[0], graph.specs[turn.inputs[0]].shape
    blocks = _PIXEL_SHUFFLES.get(tuple(turn.attributes["perm"]))
    if blocks and sizes[blocks[0]] == sizes[blocks[1]] and len(graph.specs[node.outputs[0]].shape) == 4:
        return None
    wanted = [axis for axis in turn.attributes["perm"] if sizes[axis] > 1]
    order = sorted(wanted)
    for start, axis in enumerate(wanted):
        first = last = order.index(axis)
        if first == start:
            continue
        while last < len(order) and order[last] == wanted[start + last - first]:
            last += 1
        done, passed, run, rest = order[:start], order[start:first], order[first:last], order[last:]
        shape = [1, *(prod(sizes[each] for each in group) for group in (done, passed, run, rest))]
        x = builder.add("Transpose", builder.reshape(x, shape), perm=[0, 1, 3, 2, 4])
        order = done + run + passed + rest
    return builder.reshape(x, graph.specs[node.outputs[0]].shape)


def _producer(graph: Graph, name: str, op: str, fewest_axes: int) -> Node | None:
    if name not in graph.specs or len(graph.specs[name].shape) < fewest_axes:
        return None
    node = graph.producers().get(name)
    return node if node and node.op == op else None


def identity(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite an Identity of an input or output as two negations.

    pnnx crashes when an output is also an input, or another output.
    """
    if node.inputs[0] not in (*graph.inputs, *graph.outputs):
        return None
    return builder.add("Neg", builder.add("Neg", node.inputs[0]))


def first_axis(builder: GraphBuilder, graph: Graph, node: Node) -> Sequence[str] | None:
    """Hide the batch from a node that works along it.

    A node that works along the first axis gets tensors in which pnnx sees no batch.

    ncnn runs each layer on one item of the batch at a time, and only its Reshape moves values between items.
    """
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
    """Hide the batch from a recurrent layer.

    The steps of a recurrent layer may be the batch of the layers before it.
    """
    x = hide_batch(builder, node.inputs[0], graph.specs[node.inputs[0]].shape)
    return builder.copy(node, [x, *node.inputs[1:]])


def hide_batch(builder: GraphBuilder, x: str, shape: Sequence[int]) -> str:
    """`x` again. pnnx loses the batch in a flat tensor, and would fuse Reshapes with nothing between them."""
    return builder.reshape(builder.add("Neg", builder.add("Neg", builder.reshape(x, [-1]))), shape)
