"""From the work of each kernel to its time on a device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npubench.models.graph import Array
from npubench.quant.cost.device import BYTES, Hardware, Parameters
from npubench.quant.cost.layers import BLOCK, INPUT, Work

BOUNDS = ("matrix", "vector", "memory", "layout", "launch")
# With AIPP, ATC can store a picture in blocks of four channels.
_SMALL_BLOCK = 4


@dataclass(frozen=True)
class Demand:
    """What each kernel asks of one device, whatever its parameters. Cycles are at the peak rate."""

    hardware: Hardware
    matrix_cycles: Array
    vector_cycles: Array
    ddr_bytes: Array
    buffer_bytes: Array
    reordered_bytes: Array
    launches: Array

    def parts_ms(self, fitted: Parameters) -> Array:
        """A row for each of `BOUNDS`, and a column for each kernel."""
        chip = self.hardware
        cycle_ms = 1e-3 / chip.mhz
        ddr = self.ddr_bytes / (chip.ddr_gb_per_s * 1e6 * fitted.ddr_efficiency)
        return np.stack(
            [
                cycle_ms * self.matrix_cycles / fitted.matrix_efficiency,
                cycle_ms * self.vector_cycles / fitted.vector_efficiency,
                ddr + cycle_ms * self.buffer_bytes / (chip.cores * fitted.buffer_bytes),
                cycle_ms * self.reordered_bytes / (chip.cores * fitted.reorder_bytes),
                cycle_ms * self.launches * fitted.launch_cycles,
            ]
        )

    def ms(self, fitted: Parameters) -> Array:
        total: Array = self.parts_ms(fitted).sum(axis=0)
        return total


def demand(
    works: Sequence[Work], hardware: Hardware, factors: Sequence[str], results: Sequence[str], aipp: bool
) -> Demand:
    """`factors` is the precision in which each kernel multiplies, and `results` that of the rest."""
    table = np.array([work[1:] for work in works], float).T
    groups, rows, columns, channels, taps, vector, reads, writes, weights, reordered, reorderings = table
    factor_bytes, result_bytes = (np.array([BYTES[name] for name in side]) for side in (factors, results))
    macs_per_cycle = np.array([hardware.matrix_macs.get(name, 0) for name in factors])
    lanes = hardware.vector_bytes / result_bytes
    # Narrow groups share a block, on its diagonal.
    packed = np.clip(BLOCK // np.maximum(np.maximum(channels, columns), 1), 1, np.maximum(groups, 1))
    depth = _padded(channels * packed) * taps
    if aipp:
        depth = np.where((groups == 1) & (channels <= _SMALL_BLOCK), _padded(_SMALL_BLOCK * taps), depth)
        reordered = reordered * np.array([work.op != INPUT for work in works])
    padded = np.ceil(groups / packed) * _padded(rows) * _padded(columns * packed) * depth
    on_matrix = macs_per_cycle > 0
    vector = vector + ~on_matrix * 2 * groups * rows * columns * channels * taps
    activations = (reads + writes) * result_bytes
    spilled = np.maximum(activations - hardware.buffer_mib * 2**20, 0)
    return Demand(
        hardware,
        matrix_cycles=on_matrix * padded / np.maximum(macs_per_cycle, 1) / hardware.cores,
        vector_cycles=vector / lanes / hardware.cores,
        ddr_bytes=weights * factor_bytes + spilled,
        buffer_bytes=activations,
        reordered_bytes=reordered * result_bytes,
        launches=(writes > 0) + reorderings,
    )


def _padded(count: Array) -> Array:
    padded: Array = np.ceil(count / BLOCK) * BLOCK
    return padded
