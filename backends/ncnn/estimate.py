"""The time that a converted model would take on a board."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from npubench.backends.ncnn.binding import Binding, read_layers
from npubench.backends.ncnn.naming import Names
from npubench.backends.ncnn.options import NcnnOptions
from npubench.backends.ncnn.session import Engine, NcnnSession
from npubench.quant.cost.estimate import Estimate
from npubench.quant.cost.ncnn.device import NcnnDevice
from npubench.quant.cost.ncnn.estimate import NcnnCostModel
from npubench.quant.cost.ncnn.layers import Shapes
from npubench.quant.cost.ncnn.timing import Flags
from npubench.quant.targets.ncnn.param import Layer


def board_estimate(
    folder: Path,
    binding: Binding,
    device: NcnnDevice,
    threads: int | None,
    options: NcnnOptions,
    name_nodes: bool = False,
) -> Estimate:
    """`threads` is the board's, and None means ncnn's default there. `name_nodes` names the layers after
    the model's nodes, which takes a run of the float model."""
    layers = read_layers(folder)
    # Ones are valid as indices, divisors and masks.
    feeds = {port.name: np.ones(port.shape, port.dtype) for port in binding.inputs}
    with closing(NcnnSession(folder, binding, Engine.exact(1))) as session, session.start(feeds) as extractor:
        shapes = blob_shapes(extractor, layers)
    flags = Flags(options.fp16_storage, options.fp16_arithmetic, options.bf16_storage, options.winograd)
    nodes = Names(folder, binding).nodes if name_nodes else None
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
