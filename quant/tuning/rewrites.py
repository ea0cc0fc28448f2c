"""Restating layers so that they compute the same in float, and round less as integers."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

import numpy as np

from npubench.models.graph import Array, Tensors
from npubench.quant.targets.noe.kernels import pooling
from npubench.quant.targets.noe.network import LayerGraph
from npubench.quant.targets.noe.operators import LINEAR, Operator
from npubench.quant.tuning.editing import Editor, before_activation, wiring

_LARGEST_KERNEL = 8
# A gate of its own pays where the widest channel reaches this many times as far as a typical one.
_UNEVEN = 2.0


def restate_pools(network: LayerGraph) -> LayerGraph:
    """A global average keeps the coarse step of its input. A depthwise convolution has a range of its own."""
    editor, specs = Editor(network), network.graph.specs
    for layer, rule in zip(network.layers, network.rules, strict=True):
        if rule.kernel is not pooling.global_average or pooling.reduced_axes(layer, network.graph) != [2, 3]:
            editor.add(layer)
            continue
        source, output = layer.inputs[0], layer.outputs[0]
        batch, channels, *sizes = specs[source].shape
        kernel = [max(k for k in range(1, _LARGEST_KERNEL + 1) if size % k == 0) for size in sizes]
        if len(kernel) != 2 or prod(kernel) == 1:
            editor.add(layer)
            continue
        if kernel != sizes:
            window = [size // k for size, k in zip(sizes, kernel, strict=True)]
            coarse = editor.tensor(f"{output}_coarse", (batch, channels, *kernel))
            source = editor.node(
                layer.name, "AveragePool", [source], coarse, kernel_shape=window, strides=window
            )
        flat = len(specs[output].shape) == 2
        mean = editor.tensor(f"{output}_mean", (batch, channels, 1, 1)) if flat else output
        weight = np.full((channels, 1, *kernel), 1 / prod(kernel))
        editor.depthwise(layer.name, source, mean, weight, np.zeros(channels))
        if flat:
            editor.node(layer.name, "Flatten", [mean], output)
    return editor.finish()


def restate_scalings(network: LayerGraph) -> LayerGraph:
    """A scale and shift of a feature map becomes a depthwise convolution, which the later steps can tune."""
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


def restate_swishes(network: LayerGraph, peaks: Tensors) -> LayerGraph:
    """A hard-swish becomes one table where its channels are alike. Elsewhere a depthwise convolution computes
    the gate, so that the channels can be rescaled on both sides of it."""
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
    raised, gate = (editor.tensor(f"{output}_{part}", shape) for part in ("raised", "gate"))
    three, zero, six = (editor.constant(f"{output}_{value}", value) for value in (3, 0, 6))
    if gated:
        editor.depthwise(layer.name, source, raised, np.full((shape[1], 1, 1, 1), 6), np.full(shape[1], 3))
    else:
        editor.node(layer.name, "Add", [source, three], raised)
    editor.node(layer.name, "Clip", [raised, zero, six], gate)
    if gated:
        editor.node(layer.name, "Mul", [source, gate], output)
    else:
        product = editor.node(layer.name, "Mul", [source, gate], editor.tensor(f"{output}_product", shape))
        editor.node(layer.name, "Div", [product, editor.constant(f"{output}_divisor", 6)], output)
