"""Rewrites that keep the float function, and let equalization reach more channels."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from npubench.models.graph import Array, Graph, Tensors
from npubench.quant.core.layers import LINEAR, LayerGraph, Operator
from npubench.quant.tuning.editing import Editor, before_activation, wiring

# A gate of its own pays where the widest channel reaches this many times as far as a typical one.
_UNEVEN = 2.0


def scalings_as_convolutions(network: LayerGraph) -> Graph:
    """The graph with each scale and shift of a feature map as a depthwise convolution, which can be tuned."""
    editor = Editor(network)
    for layer in network.layers:
        shape = network.graph.specs[layer.outputs[0]].shape
        if layer.op in ("BatchNorm", "ScalarMul") and len(shape) == 4 and shape[1] > 1:
            gain, offset = layer.parameters
            if layer.axis == 1 or np.ptp(gain) == np.ptp(offset) == 0:
                gain, offset = np.resize(gain, (shape[1], 1, 1, 1)), np.resize(offset, shape[1])
                editor.depthwise(layer.name, layer.inputs[0], layer.outputs[0], gain, offset)
                continue
        editor.add(layer)
    return editor.finish()


def rewrite_hard_swishes(network: LayerGraph, peaks: Tensors) -> Graph:
    """The graph with each hard-swish as one table, where its channels are alike.

    Elsewhere a depthwise convolution computes the gate, so that channels can be rescaled on both sides of it.
    """
    editor, (writers, readers) = Editor(network), wiring(network)
    swishes = {
        layer.outputs[0]: found
        for layer in network.layers
        if (found := _hard_swish(layer, writers, readers)) and found[0] not in network.graph.outputs
    }
    gated = {
        source
        for source, parts in swishes.values()
        if source in peaks
        and writers[source].op in LINEAR
        and not writers[source].activation
        and len(readers[source]) == parts
        and len(network.graph.specs[source].shape) == 4
        and _is_uneven(peaks[source][1].max(axis=0))
    }
    for layer in network.layers:
        output = layer.outputs[0]
        if output in gated:
            # The gate comes out of a Relu6, six times too large.
            editor.add(replace(layer, weight=layer.parameters[0] / 6, bias=layer.parameters[1] / 6))
        elif output in swishes:
            _add_hard_swish(editor, layer, swishes[output][0], swishes[output][0] in gated)
        else:
            editor.add(layer)
    return editor.finish()


def _is_uneven(reach: Array) -> bool:
    return bool(reach.max() > _UNEVEN * np.median(np.maximum(reach, 3)))


def _hard_swish(
    layer: Operator, writers: Mapping[str, Operator], readers: Mapping[str, list[Operator]]
) -> tuple[str, int] | None:
    """The input of the hard-swish that ends in `layer`, and how many of its layers read that input."""
    if layer.op == "HardSwish":
        return layer.inputs[0], 1
    if layer.op == "Mul" and before_activation(layer) == layer.outputs[0]:
        for source, gate in (layer.inputs, layer.inputs[::-1]):
            table = writers.get(gate)
            if table and table.op == "HardSigmoid" and table.inputs[0] == source and len(readers[gate]) == 1:
                slope, offset = table.attributes.get("alpha", 0.2), table.attributes.get("beta", 0.5)
                if abs(slope - 1 / 6) < 1e-5 and offset == 0.5:
                    return source, 2
    return None


def _add_hard_swish(editor: Editor, layer: Operator, source: str, gated: bool) -> None:
    output, shape = layer.outputs[0], editor.graph.specs[source].shape
    shifted, gate = (editor.tensor(f"{output}_{part}", shape) for part in ("raised", "gate"))
    three, zero, six = (editor.constant(f"{output}_{value}", value) for value in (3, 0, 6))
    if gated:
        editor.depthwise(layer.name, source, shifted, np.full((shape[1], 1, 1, 1), 6), np.full(shape[1], 3))
    else:
        editor.node(layer.name, "Add", [source, three], shifted)
    editor.node(layer.name, "Clip", [shifted, zero, six], gate)
    if gated:
        editor.node(layer.name, "Mul", [source, gate], output)
    else:
        product = editor.node(layer.name, "Mul", [source, gate], editor.tensor(f"{output}_product", shape))
        editor.node(layer.name, "Div", [product, editor.constant(f"{output}_divisor", 6)], output)
