"""Folding a BatchNormalization into the layer before it."""

import numpy as np

from npubench.models.graph import Array, Graph, Node
from npubench.models.tidying import tensor_names, unused_name


def fold_batch_norms(graph: Graph) -> None:
    """The layer keeps its name and takes the norm's output. New constants keep shared ones safe."""
    producers, consumers = graph.producers(), graph.consumers()
    taken = tensor_names(graph)
    for norm in [node for node in graph.nodes if node.op == "BatchNormalization"]:
        source = norm.inputs[0]
        layer = producers.get(source)
        if (
            layer is None
            or len(consumers[source]) > 1
            or source in graph.outputs
            or not _folds(layer, norm, graph)
        ):
            continue
        gamma, beta, mean, variance = (graph.constants[name] for name in norm.inputs[1:])
        # In the weights' own precision and in this order, which the vendor's integers depend on.
        gain = gamma / np.sqrt(variance + np.float32(norm.attributes.get("epsilon", 1e-5)))
        weight = graph.constants[layer.inputs[1]]
        bias = graph.constants.get(layer.input(2), np.float32(0)) * np.float32(
            layer.attributes.pop("beta", 1)
        )
        folded = {"weight": _scale_outputs(layer, weight, gain), "bias": (bias - mean) * gain + beta}
        del layer.inputs[1:]
        for role, value in folded.items():
            layer.inputs.append(unused_name(f"{norm.outputs[0]}.{role}", taken))
            graph.constants[layer.inputs[-1]] = value.astype(weight.dtype, copy=False)
        layer.outputs, norm.outputs = norm.outputs[:1], []
        producers[layer.outputs[0]] = layer
    graph.nodes = [node for node in graph.nodes if node.outputs]


def _folds(layer: Node, norm: Node, graph: Graph) -> bool:
    return (
        layer.op in ("Conv", "ConvTranspose", "Gemm")
        and not (layer.domain or norm.domain or any(norm.outputs[1:]) or norm.attributes.get("training_mode"))
        and all(name in graph.constants for name in (*layer.inputs[1:], *norm.inputs[1:]) if name)
    )


def _scale_outputs(layer: Node, weight: Array, gain: Array) -> Array:
    scaled: Array
    if layer.op == "ConvTranspose":
        groups = layer.attributes.get("group", 1)
        by_group = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].size)
        scaled = (by_group * gain.reshape(groups, 1, -1, 1)).reshape(weight.shape)
    elif layer.op == "Gemm" and not layer.attributes.get("transB"):
        scaled = weight * gain
    else:
        scaled = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
    return scaled
