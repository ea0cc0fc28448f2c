"""Global averages as depthwise convolutions, which have ranges of their own."""

from math import prod

import numpy as np

from npubench.models.graph import Graph
from npubench.quant.core.layers import LayerGraph, reduced_axes
from npubench.quant.tuning.candidate import Candidate
from npubench.quant.tuning.editing import Editor
from npubench.quant.tuning.passes.clipping import recalibrated
from npubench.quant.tuning.passes.equalization import Equalization, equalized
from npubench.quant.tuning.search import ActivationPass
from npubench.quant.tuning.trials import TuningData

_LARGEST_KERNEL = 8


class Pooling(ActivationPass):
    """Rewrites the global averages that would keep the coarse step of their input."""

    name = "pooling"
    detail = "global averages get ranges of their own"

    def applies(self, candidate: Candidate, data: TuningData) -> bool:
        return bool(_kernels(data))

    def propose(self, candidate: Candidate, data: TuningData) -> Candidate:
        # The new layers free more channels, so equalization starts again from the network as given.
        network = data.target.quantizer.fuse(pools_as_convolutions(data.start.network, _kernels(data)))
        if data.has_kept(Equalization.name):
            return equalized(network, data)
        return recalibrated(network, data.peaks(network), data)


def _kernels(data: TuningData) -> dict[str, list[int]]:
    """The kernel of the convolution for each average that can become one, by its output."""
    network, kernels = data.start.network, {}
    graph, inheriting = network.graph, data.target.inheriting_layers(network)
    for layer in network.layers:
        is_global = layer.op in ("GlobalAveragePool", "ReduceMean") and layer.outputs[0] in inheriting
        if is_global and reduced_axes(layer, graph) == [2, 3]:
            sizes = graph.specs[layer.inputs[0]].shape[2:]
            kernel = [max(k for k in range(1, _LARGEST_KERNEL + 1) if size % k == 0) for size in sizes]
            if len(kernel) == 2 and prod(kernel) > 1:
                kernels[layer.outputs[0]] = kernel
    return kernels


def pools_as_convolutions(network: LayerGraph, kernels: dict[str, list[int]]) -> Graph:
    """The graph with those averages as depthwise convolutions, after an AveragePool if need be."""
    editor, specs = Editor(network), network.graph.specs
    for layer in network.layers:
        if not (kernel := kernels.get(layer.outputs[0])):
            editor.add(layer)
            continue
        source, output = layer.inputs[0], layer.outputs[0]
        batch, channels, *sizes = specs[source].shape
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
