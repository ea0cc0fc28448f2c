"""Rewrites of convolutions, pools and resizes."""

import numpy as np

from npubench.models.builder import GraphBuilder
from npubench.models.graph import Graph, Node
from npubench.models.pooling import with_explicit_pads


def explicit_pads(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Spell out the pads that `auto_pad` stands for."""
    attributes = with_explicit_pads(node, graph)
    return builder.add(node.op, *node.inputs, **attributes) if attributes != node.attributes else None


def average_pool(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite an AveragePool with uneven padding.

    Uneven padding becomes a Pad, and the edges are scaled up for the zeros that it adds.
    """
    attributes = with_explicit_pads(node, graph)
    sizes, results = (graph.specs[name].shape[2:] for name in (node.inputs[0], node.outputs[0]))
    begins, ends = np.reshape(attributes.pop("pads", [0] * 2 * len(sizes)), (2, -1))
    if (begins == ends).all() or attributes.get("ceil_mode") or max(attributes.pop("dilations", [1])) > 1:
        return explicit_pads(builder, graph, node)
    padded = builder.add("Pad", node.inputs[0], np.array([0, 0, *begins, 0, 0, *ends]), mode="constant")
    pooled = builder.add(node.op, padded, **attributes)
    if attributes.get("count_include_pad"):
        return pooled
    gain = np.ones((1, 1), np.float32)
    strides = attributes.get("strides", [1] * len(sizes))
    for size, count, window, stride, begin in zip(
        sizes, results, attributes["kernel_shape"], strides, begins, strict=True
    ):
        starts = np.arange(count) * stride - begin
        gain = np.multiply.outer(gain, window / (np.minimum(starts + window, size) - starts.clip(0)))
    return builder.add("Mul", pooled, gain.astype(np.float32))


def conv_transpose(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a ConvTranspose's padding.

    Padding that is uneven, or left for the runtime to work out, becomes a crop.
    """
    attributes = dict(node.attributes)
    pads, mode = attributes.pop("pads", []), attributes.pop("auto_pad", "NOTSET")
    begins = np.array(pads[: len(pads) // 2], np.int64)
    sizes, results = (np.array(graph.specs[name].shape[2:]) for name in (node.inputs[0], node.outputs[0]))
    if attributes.pop("output_shape", None) or mode.startswith("SAME"):
        reach = (np.array(graph.specs[node.inputs[1]].shape[2:]) - 1) * attributes.get("dilations", 1) + 1
        whole = (sizes - 1) * attributes.get("strides", 1) + attributes.get("output_padding", 0) + reach
        if (excess := whole - results).min() < 0:
            return None
        begins = excess // 2 if mode == "SAME_UPPER" else excess - excess // 2
    elif pads == begins.tolist() * 2:
        return None
    uncropped = builder.add(node.op, *node.inputs, **attributes)
    return builder.add("Slice", uncropped, begins, begins + results, np.arange(2, 2 + len(begins)))


def resize(builder: GraphBuilder, graph: Graph, node: Node) -> str | None:
    """Rewrite a nearest Resize in PyTorch's form.

    Upsampling by whole factors repeats pixels, under ONNX's default rounding as under PyTorch's.
    """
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
