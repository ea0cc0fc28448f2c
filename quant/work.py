"""How much arithmetic a node does."""

from math import prod

from npubench.models.graph import Graph, Node


def multiply_accumulates(node: Node, graph: Graph) -> int:
    """For convolutions, matrix products and recurrent layers; 0 for everything else."""
    shapes = [graph.specs[name].shape if name in graph.specs else () for name in node.inputs]
    outputs = graph.specs[node.outputs[0]].size if node.outputs[0] in graph.specs else 0
    match node.op:
        case "Conv":
            return outputs * prod(shapes[1][1:])
        case "ConvTranspose":
            return prod(shapes[0]) * prod(shapes[1][1:])
        case "Gemm":
            return outputs * shapes[0][0 if node.attributes.get("transA") else 1]
        case "MatMul":
            return outputs * prod(shapes[0][-1:])
        case "GRU" | "LSTM" | "RNN":
            return prod(shapes[0][:2]) * (prod(shapes[1]) + prod(shapes[2]))
    return 0
