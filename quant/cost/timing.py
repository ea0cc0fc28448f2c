"""From the work of each kernel to its time on a device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npubench.models.graph import Array
from npubench.quant.cost.device import BYTES, Hardware, Parameters
from npubench.quant.cost.layers import BLOCK, COPYING, INPUT, OUTPUT, START, Work

BOUNDS = ("matrix", "vector", "memory", "layout", "launch")
# With --enable_small_channel=1, ATC stores an image in blocks of four channels.
_SMALL_BLOCK = 4


class Demand(NamedTuple):
    """What each kernel asks of one device. All but `ddr_bytes` are milliseconds if every parameter is 1."""

    matrix: Array
    depthwise: Array
    vector: Array
    ddr: Array
    buffer: Array
    reorder: Array
    launch: Array
    start: Array
    ddr_bytes: Array

    def parts_ms(self, fitted: Parameters) -> list[Array]:
        """One for each of `BOUNDS`."""
        return [
            self.matrix / fitted.matrix_efficiency + self.depthwise / fitted.depthwise_efficiency,
            self.vector / fitted.vector_efficiency,
            self.ddr / fitted.ddr_efficiency + self.buffer / fitted.buffer_bytes,
            self.reorder / fitted.reorder_bytes,
            self.launch * fitted.launch_cycles + self.start * fitted.start_cycles,
        ]

    def ms(self, fitted: Parameters) -> Array:
        """The matrix unit, the vector unit and the memory work side by side, so the slowest sets the pace."""
        matrix, vector, memory, layout, launch = self.parts_ms(fitted)
        total: Array = np.maximum(np.maximum(matrix, vector), memory) + layout + launch
        return total


def demand(
    works: Sequence[Work],
    hardware: Hardware,
    factors: Sequence[str],
    results: Sequence[str],
    aipp: bool,
    small_channel: bool,
) -> Demand:
    """What each kernel asks of an NPU.

    `factors` is the precision in which each kernel multiplies, and `results` that of the rest.
    """
    table = np.array([work[1:] for work in works], float).T
    groups, rows, columns, channels, taps, vector, reads, writes, weights, reordered, helpers = table
    ops = np.array([work.op for work in works])
    factor_bytes, result_bytes = (np.array([BYTES[name] for name in side]) for side in (factors, results))
    rates = {str(name): rate for name, rate in hardware.matrix_macs.items()}
    macs_per_cycle = np.array([rates.get(name, 0) for name in factors])
    # Narrow groups share a block, on its diagonal.
    packed = np.clip(BLOCK // np.maximum(np.maximum(channels, columns), 1), 1, np.maximum(groups, 1))
    depth = _padded(channels * packed) * taps
    if small_channel:
        depth = np.where((groups == 1) & (channels <= _SMALL_BLOCK), _padded(_SMALL_BLOCK * taps), depth)
    if aipp:
        reordered = reordered * (ops != INPUT)
    padded = np.ceil(groups / packed) * _padded(rows) * _padded(columns * packed) * depth
    on_matrix = macs_per_cycle > 0
    vector = vector + ~on_matrix * 2 * groups * rows * columns * channels * taps
    cycles = on_matrix * padded / np.maximum(macs_per_cycle, 1)
    depthwise = (groups > 1) & (channels == 1)
    ports = reads * (ops == INPUT) + writes * (ops == OUTPUT)
    if not hardware.blocked_layout:
        # No cut through the channels needs a conversion, and an input or output is not padded.
        converts = ~np.isin(ops, list(COPYING))
        reordered = np.where(ports, np.minimum(ports, reordered), reordered) * converts
        helpers = helpers * converts
    activations = (reads + writes) * result_bytes
    spilled = np.maximum(activations - hardware.buffer_mib * 2**20, 0)
    ddr_bytes = weights * factor_bytes + np.maximum(spilled, ports * result_bytes)
    cycle_ms = 1e-3 / hardware.mhz
    shared_cycle_ms = cycle_ms / hardware.cores
    return Demand(
        matrix=shared_cycle_ms * cycles * ~depthwise,
        depthwise=shared_cycle_ms * cycles * depthwise,
        vector=shared_cycle_ms * vector * result_bytes / hardware.vector_bytes,
        ddr=ddr_bytes / hardware.ddr_gb_per_s / 1e6,
        buffer=shared_cycle_ms * activations,
        reorder=shared_cycle_ms * reordered * result_bytes,
        launch=cycle_ms * ((writes > 0) + helpers),
        start=cycle_ms * (ops == START),
        ddr_bytes=ddr_bytes,
    )


def _padded(count: Array) -> Array:
    padded: Array = np.ceil(count / BLOCK) * BLOCK
    return padded
