"""Types that `Graph.specs` lacks, and the bodies of If, Loop and Scan as graphs."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from npubench.models.graph import Graph
from npubench.models.onnx_file import graphs
from npubench.models.serde import bodies, read_body, to_proto


def survey(graph: Graph) -> tuple[set[str], set[str]]:
    """The names of all tensors and of the float32 ones, those inside bodies included."""
    names = {*graph.inputs, *graph.constants, *(name for node in graph.nodes for name in node.outputs)} - {""}
    floats = {name for name, spec in graph.specs.items() if spec.dtype == "float32"}
    floats |= {name for name, value in graph.constants.items() if value.dtype == "float32"}
    if names <= {*graph.specs, *graph.constants} and not any(bodies(node) for node in graph.nodes):
        return names, floats
    for part in graphs(onnx.shape_inference.infer_shapes(to_proto(graph)).graph):
        values = (*part.input, *part.value_info, *part.output)
        types = {value.name: value.type.tensor_type.elem_type for value in values}
        types |= {tensor.name: tensor.data_type for tensor in part.initializer}
        names |= {*types, *(name for node in part.node for name in node.output)}
        floats |= {name for name, kind in types.items() if kind == onnx.TensorProto.FLOAT}
    return names, floats


def named_body(body: onnx.GraphProto, opset: int) -> Graph:
    """A body as a graph whose nodes have unique names."""
    graph = read_body(body, opset)
    nodes = []
    for index, node in enumerate(graph.nodes):
        if node.op == "Constant" and "value" in node.attributes:
            graph.constants[node.outputs[0]] = node.attributes["value"]
        else:
            # Loading gives unique names only to the nodes of the main graph.
            nodes.append(replace(node, name=f"{node.name}#{index}"))
    return replace(graph, nodes=nodes)


def write_body(graph: Graph, inputs: Sequence[onnx.ValueInfoProto]) -> onnx.GraphProto:
    """A graph as the body of a control-flow node."""
    body = to_proto(graph).graph
    body.input.extend(inputs)
    return body
