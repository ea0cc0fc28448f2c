"""Bringing a graph to the one form that every backend starts from."""

import numpy as np

from npubench.models.graph import Graph
from npubench.models.serde import infer_specs


def normalise(graph: Graph) -> Graph:
    _lift_constants(graph)
    _fold_batch_norms(graph)
    return infer_specs(graph.computing(graph.outputs))


def _lift_constants(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op == "Constant":
            graph.constants[node.outputs[0]] = node.attributes["value"]
    graph.nodes = [node for node in graph.nodes if node.op != "Constant"]


def _fold_batch_norms(graph: Graph) -> None:
    producers, consumers = graph.producers(), graph.consumers()
    for norm in [node for node in graph.nodes if node.op == "BatchNormalization"]:
        conv = producers.get(norm.inputs[0])
        if conv is None or conv.op != "Conv" or len(consumers[norm.inputs[0]]) > 1:
            continue
        gamma, beta, mean, variance = (graph.constants[name] for name in norm.inputs[1:])
        gain = gamma / np.sqrt(variance + np.float32(norm.attributes.get("epsilon", 1e-5)))
        weight = graph.constants[conv.inputs[1]]
        bias = graph.constants.get(conv.input(2), np.float32(0))
        conv.inputs[1:] = [f"{norm.outputs[0]}.weight", f"{norm.outputs[0]}.bias"]
        graph.constants[conv.inputs[1]] = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
        graph.constants[conv.inputs[2]] = bias * gain + (beta - mean * gain)
        conv.outputs, norm.outputs = norm.outputs, []
