"""Lifting an old graph to the oldest operator set that the backends read."""

import numpy as np
from onnx import version_converter

from npubench.errors import InputError
from npubench.models.folding import with_weights
from npubench.models.graph import Graph, Node
from npubench.models.serde import to_proto, without_weights

OLDEST_OPSET = 13
_RESIZE_GAINED_MODES = 11
# The converter cannot cross this: it drops the axis from the model's inputs.
_SCAN_LOST_ITS_BATCH = 9


def lift_opset(graph: Graph) -> Graph:
    """Needs folded constants: the converter reads shapes and scales."""
    for node in graph.nodes:
        if node.op == "Scan" and graph.opset < _SCAN_LOST_ITS_BATCH:
            raise InputError(
                f"The node {node.name!r} is a Scan of opset {graph.opset}, which npubench does not take. "
                f"Export the model at opset {OLDEST_OPSET} or newer."
            )
    converted = version_converter.convert_version(to_proto(without_weights(graph)), OLDEST_OPSET)
    lifted = with_weights(converted, graph)
    originals = graph.producers()
    for node in lifted.nodes:
        if not node.name and node.outputs[0] in originals:
            node.name = originals[node.outputs[0]].name
        if node.op == "Resize":
            _repair_resize(node, lifted, graph.opset)
    return lifted


def _repair_resize(node: Node, graph: Graph, source_opset: int) -> None:
    if source_opset < _RESIZE_GAINED_MODES:
        # The converter leaves the new defaults, which sample other pixels than the old operator did.
        shrinks = np.any(graph.constants.get(node.input(2), np.ones(1)) < 1)
        node.attributes["coordinate_transformation_mode"] = "asymmetric"
        node.attributes["nearest_mode"] = "ceil" if shrinks else "floor"
    # Old graphs pass empty tensors for what is now omitted.
    node.inputs = [
        "" if name in graph.constants and not graph.constants[name].size else name for name in node.inputs
    ]
    if node.attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        node.inputs[1] = ""
