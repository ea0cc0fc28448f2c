"""The time that a converted model would take on a board."""

from pathlib import Path

from npubench.backends.ncnn.binding import Binding, read_layers
from npubench.backends.ncnn.naming import Names
from npubench.backends.ncnn.options import NcnnOptions
from npubench.backends.ncnn.session import measure_shapes
from npubench.quant.cost.estimate import Estimate
from npubench.quant.cost.ncnn.device import NcnnDevice
from npubench.quant.cost.ncnn.estimate import NcnnCostModel
from npubench.quant.cost.ncnn.timing import Flags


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
    layers, shapes = read_layers(folder), measure_shapes(folder, binding)
    flags = Flags(options.fp16_storage, options.fp16_arithmetic, options.bf16_storage, options.winograd)
    nodes = Names(folder, binding).nodes if name_nodes else None
    return NcnnCostModel(layers, shapes, device, threads, flags).estimate(nodes)
