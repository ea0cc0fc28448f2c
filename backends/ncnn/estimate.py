"""The time that a converted model would take on a board."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from npubench.backends.ncnn.binding import PARAM, Binding
from npubench.backends.ncnn.options import NcnnOptions
from npubench.backends.ncnn.session import Engine, NcnnSession
from npubench.models.graph import Graph
from npubench.quant.cost.estimate import Estimate
from npubench.quant.cost.ncnn.device import NcnnDevice
from npubench.quant.cost.ncnn.estimate import NcnnCostModel
from npubench.quant.cost.ncnn.layers import Shapes
from npubench.quant.cost.ncnn.timing import Flags
from npubench.quant.targets.ncnn.param import Layer, parse_layers


def board_estimate(
    folder: Path,
    binding: Binding,
    device: NcnnDevice,
    threads: int | None,
    options: NcnnOptions,
    graph: Graph | None = None,
) -> Estimate:
    """`threads` is the board's, and None means ncnn's default there. With the model's `graph`, the layers
    are named after its nodes."""
    layers = parse_layers((folder / PARAM).read_text(encoding="utf-8"))
    # Ones are valid as indices, divisors and masks.
    feeds = {port.name: np.ones(port.shape, port.dtype) for port in binding.inputs}
    with closing(NcnnSession(folder, binding, Engine.exact(1))) as session, session.start(feeds) as extractor:
        shapes = blob_shapes(extractor, layers)
    flags = Flags(options.fp16_storage, options.fp16_arithmetic, options.bf16_storage, options.winograd)
    nodes = _layer_nodes(folder, binding, graph, layers) if graph else None
    return NcnnCostModel(layers, shapes, device, threads, flags).estimate(nodes)


def blob_shapes(extractor: Any, layers: Sequence[Layer]) -> Shapes:
    """A .param holds no shapes, so this runs the net. `extractor` has its inputs set.

    Each blob is looked at before its reader runs, so ncnn may free it as usual.
    """
    shapes = {}
    for blob in (top for layer in layers for top in layer.tops):
        mat = ncnn.Mat()
        if not extractor.extract(blob, mat) and not mat.empty():
            axes = {1: (), 2: (mat.h,), 3: (mat.c, mat.h), 4: (mat.c, mat.d, mat.h)}[mat.dims]
            shapes[blob] = (mat.n, *axes, mat.w)
    return shapes


def _layer_nodes(
    folder: Path, binding: Binding, graph: Graph, layers: Sequence[Layer]
) -> Mapping[str, list[str]]:
    """A layer stands for the nodes that lead to its blobs from the tensors that other blobs hold."""
    from npubench.backends.ncnn.matching import match_blobs

    matches, producers = match_blobs(folder, binding, 1), graph.producers()
    writers = {top: layer.name for layer in layers for top in layer.tops}
    owners: dict[str, str] = {}
    for tensor in (name for name in producers if name in matches):
        waiting = [tensor]
        while waiting:
            node = producers[waiting.pop()]
            if node.name not in owners:
                owners[node.name] = writers[matches[tensor].blob]
                waiting += [name for name in node.reads if name in producers and name not in matches]
    nodes: dict[str, list[str]] = {}
    for node in graph.nodes:
        if node.name in owners:
            nodes.setdefault(owners[node.name], []).append(node.name)
    return nodes
