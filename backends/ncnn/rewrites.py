"""Exact rewrites of the nodes that pnnx is known to break."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from npubench.findings import Finding, name_some
from npubench.models.builder import GraphBuilder
from npubench.models.graph import Graph, Node, TensorSpec
from npubench.models.serde import infer_specs

# Adds nodes that do the work of one, and gives their result. None leaves the node alone.
Rule = Callable[[GraphBuilder, Graph, Node], str | None]

_MOST_GATHERED = 64
# pnnx runs a model once, with 7 for every integer input.
_TRIAL_ROWS = 8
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
    graph = without_idle_inputs(
        replace(graph, nodes=nodes, constants=graph.constants | builder.graph.constants)
    )
    if not changed:
        return graph, []
    labels = name_some([f"{node.name} ({node.op})" for node in changed])
    message = f"pnnx cannot convert {labels} as written, so equivalent nodes were converted."
    finding = Finding("rewritten-for-pnnx", message, "note", tuple(node.name for node in changed))
    inferred = infer_specs(graph.computing(graph.outputs))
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


def _tile(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    x, shape = node.inputs[0], graph.specs[node.inputs[0]].shape
    target = graph.specs[node.outputs[0]].shape
    for axis, (size, tiled) in enumerate(zip(shape, target, strict=True)):
        if 1 < size < tiled:
            x = builder.add("Concat", *[x] * (tiled // size), axis=axis)
    return builder.add("Expand", x, np.array(target, np.int64))


def _explicit_pads(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    mode = node.attributes.get("auto_pad", "")
    if not mode.startswith("SAME"):
        return None
    sizes, results = (graph.specs[name].shape[2:] for name in (node.inputs[0], node.outputs[0]))
    kernel = np.array(node.attributes.get("kernel_shape") or graph.specs[node.inputs[1]].shape[2:])
    reach = (kernel - 1) * node.attributes.get("dilations", 1) + 1
    total = np.maximum((np.array(results) - 1) * node.attributes.get("strides", 1) + reach - sizes, 0)
    attributes = {key: value for key, value in node.attributes.items() if key != "auto_pad"}
    begins = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return builder.add(node.op, *node.inputs, pads=[*begins, *(total - begins)], **attributes)


def _conv_transpose(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Uneven padding becomes a crop."""
    pads = node.attributes.get("pads", [])
    begins = pads[: len(pads) // 2]
    if pads == begins * 2:
        return None
    attributes = {key: value for key, value in node.attributes.items() if key != "pads"}
    whole = builder.add(node.op, *node.inputs, **attributes)
    ends = np.add(begins, graph.specs[node.outputs[0]].shape[2:])
    return builder.add("Slice", whole, np.array(begins, np.int64), ends, np.arange(2, 2 + len(begins)))


def _resize(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Upsampling by whole factors repeats pixels, under ONNX's default rounding as under PyTorch's."""
    attributes = node.attributes
    before, after = (np.array(graph.specs[name].shape) for name in (node.inputs[0], node.outputs[0]))
    if (
        attributes.get("mode", "nearest") != "nearest"
        or attributes.get("coordinate_transformation_mode", "half_pixel") != "half_pixel"
        or not attributes.get("nearest_mode", "round").startswith("round")
        or (after % before).any()
    ):
        return None
    scales = (after / before).astype(np.float32)
    return builder.add(
        "Resize",
        node.inputs[0],
        "",
        scales,
        mode="nearest",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


def _strided_slice(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Steps over height and width become a pooling of single pixels."""
    if (
        len(graph.specs[node.inputs[0]].shape) != 4
        or not {node.input(3), node.input(4)} <= graph.constants.keys()
    ):
        return None
    steps = np.ones(4, np.int64)
    steps[graph.constants[node.inputs[3]]] = graph.constants[node.inputs[4]]
    if steps.min() < 1 or steps[:2].max() > 1 or steps.max() == 1:
        return None
    window = builder.add("Slice", *node.inputs[:4])
    return builder.add("MaxPool", window, kernel_shape=[1, 1], strides=steps[2:].tolist())


def _depth_to_space(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    if node.attributes.get("mode") == "CRD":
        return None
    shape, block = graph.specs[node.inputs[0]].shape, node.attributes["blocksize"]
    groups = builder.reshape(node.inputs[0], (shape[0], block**2, -1, shape[2] * shape[3]))
    reordered = builder.reshape(builder.add("Transpose", groups, perm=[0, 2, 1, 3]), shape)
    return builder.add("DepthToSpace", reordered, blocksize=block, mode="CRD")


def _transpose(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    if "perm" in node.attributes:
        return None
    rank = len(graph.specs[node.inputs[0]].shape)
    return builder.add("Transpose", node.inputs[0], perm=list(reversed(range(rank))))


def _space_to_depth(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """pnnx takes it for PyTorch's PixelUnshuffle, which orders the channels differently."""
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


def _gather(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Of a list of indices, as in a swap of RGB for BGR, pnnx keeps only the first."""
    if node.inputs[0] in graph.constants:
        return _embedding(builder, graph, node)
    indices = graph.constants.get(node.inputs[1])
    if indices is None or indices.ndim != 1 or indices.size > _MOST_GATHERED:
        return None
    axis = node.attributes.get("axis", 0)
    starts = indices.astype(np.int64).reshape(-1, 1) % graph.specs[node.inputs[0]].shape[axis]
    parts = [builder.add("Slice", node.inputs[0], start, start + 1, np.array([axis])) for start in starts]
    return builder.add("Concat", *parts, axis=axis)


def _reduce(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """pnnx loses an axis that is given alone as an input, and keeps one that is given twice."""
    axes = graph.constants.get(node.input(1))
    if axes is None or axes.size != 1:
        return None
    return builder.add(node.op, node.inputs[0], axes.repeat(2), **node.attributes)


def _identity(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """pnnx crashes when an input is also an output."""
    if node.inputs[0] not in graph.inputs:
        return None
    return builder.add("Neg", builder.add("Neg", node.inputs[0]))


_RULES: dict[str, Rule] = {
    "Conv": _explicit_pads,
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": _depth_to_space,
    "Gather": _gather,
    "Identity": _identity,
    "MaxPool": _explicit_pads,
    **dict.fromkeys(["ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum"], _reduce),
    "Resize": _resize,
    "Slice": _strided_slice,
    "SpaceToDepth": _space_to_depth,
    "Tile": _tile,
    "Transpose": _transpose,
}
