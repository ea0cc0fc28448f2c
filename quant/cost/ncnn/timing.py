"""From the work of each ncnn layer to its time on a device."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from npubench.models.graph import Array
from npubench.quant.cost.device import BYTES
from npubench.quant.cost.ncnn.device import CpuParameters, GpuParameters, NcnnDevice
from npubench.quant.cost.ncnn.layers import NcnnWork
from npubench.quant.targets.ncnn.masks import NcnnFlags

#: What is counted, by the part of a layer's time that it belongs to.
_TERMS = {
    "matrix": "gemm winograd depthwise dense int8_gemm int8_winograd int8_depthwise depth",
    "vector": "vector math scalar",
    "layout": "transform pack quantize",
    "memory": "weight activation transfer",
    "launch": "launch barrier crowded start wait",
}
#: The last is the time that a GPU leaves to its host.
BOUNDS = (*_TERMS, "CPU")
# The bits of a layer's mask that matter only for its time.
_NO_VULKAN, _NO_THREADS = 16, 128


class NcnnDemand(NamedTuple):
    """What each layer asks of one device. `counts` has a column for each parameter that is in cycles."""

    counts: Array
    cores: Array
    crowded: Array
    host_ms: Array
    ddr_bytes: Array

    def parts_ms(self, fitted: CpuParameters | GpuParameters) -> list[Array]:
        """One for each of `BOUNDS`."""
        names, bounds = _columns(type(fitted))
        cycles = np.array([getattr(fitted, f"{name}_cycles") for name in names])
        parts = (bounds * cycles * fitted.cycle_ns / 1e6) @ self.counts.T
        if isinstance(fitted, CpuParameters):
            parts[:3] /= self.cores ** np.where(
                self.crowded, fitted.crowded_efficiency, fitted.parallel_efficiency
            )
            parts[3] /= self.cores**fitted.memory_efficiency
        return [*parts, self.host_ms]

    def ms(self, fitted: CpuParameters | GpuParameters) -> Array:
        total: Array = np.sum(self.parts_ms(fitted), axis=0)
        return total


@cache
def _columns(kind: type[CpuParameters | GpuParameters]) -> tuple[list[str], Array]:
    """The terms of `counts`, and for each bound which of them are its own."""
    names = [name.removesuffix("_cycles") for name in kind.model_fields if name.endswith("_cycles")]
    return names, np.array([[name in terms.split() for name in names] for terms in _TERMS.values()])


def on_gpu(work: NcnnWork) -> bool:
    """Whether a layer runs on Vulkan."""
    return work.vulkan and not work.mask & _NO_VULKAN


def precision(work: NcnnWork, device: NcnnDevice, flags: NcnnFlags) -> str:
    """The precision of a layer's sums."""
    if device.host and not on_gpu(work):
        return precision(work, device.host, flags)
    if work.int8:
        return "int8"
    own = flags.masked(work.mask)
    return "float16" if device.fp16 and own.fp16_storage and own.fp16_arithmetic else "float32"


def element_bytes(work: NcnnWork, device: NcnnDevice, flags: NcnnFlags) -> int:
    """The size of one value in a layer's blobs."""
    own = flags.masked(work.mask)
    return BYTES["float16" if (device.fp16 and own.fp16_storage) or own.bf16_storage else "float32"]


def weight_bytes(work: NcnnWork, device: NcnnDevice, flags: NcnnFlags) -> int:
    """The size of a layer's weights in memory."""
    return work.weights * (1 if work.int8 else element_bytes(work, device, flags))


def demand(works: Sequence[NcnnWork], device: NcnnDevice, threads: int, flags: NcnnFlags) -> NcnnDemand:
    """What each layer asks of a device. On a GPU, `threads` is for the layers that run on its host."""
    rows = [_counts(work, device, flags) for work in works]
    host_ms = np.zeros(len(works))
    used = np.array([1 if work.mask & _NO_THREADS else threads for work in works])
    if device.host:
        stays = np.array([on_gpu(work) for work in works])
        host_ms = demand(works, device.host, threads, flags).ms(device.host.parameters) * ~stays
        rows = _with_transfers(rows, works, stays.tolist())
    else:
        for row, count in zip(rows, used.tolist(), strict=True):
            row["crowded" if count > device.big_cores else "barrier"] = row["launch"] * np.log2(count)
    names, _ = _columns(type(device.parameters))
    return NcnnDemand(
        counts=np.array([[row.get(name, 0) for name in names] for row in rows], float),
        cores=np.minimum(used, device.big_cores),
        crowded=used > device.big_cores,
        host_ms=host_ms,
        ddr_bytes=np.array([row.get("weight", 0) + row.get("activation", 0) for row in rows]),
    )


def _counts(work: NcnnWork, device: NcnnDevice, flags: NcnnFlags) -> dict[str, float]:
    """`launch` counts a GPU's dispatches and a CPU's parallel loops."""
    size = element_bytes(work, device, flags)
    # A vector holds half as many float32 as fp16.
    wide = 2 if device.fp16 and precision(work, device, flags) == "float32" else 1
    int8 = work.int8 and not device.is_gpu
    prefix = "int8_" * int8
    counts: dict[str, float] = {
        "vector": work.vector * wide,
        "math": work.math,
        "scalar": work.scalar,
        "weight": weight_bytes(work, device, flags),
        "activation": max((work.reads + work.writes) * size - device.cache_mib * 2**20, 0),
        "quantize": (work.reads + work.writes) * int8,
        "depth": work.channels * work.taps,
        "launch": 1,
    }
    if tile := _winograd_tile(work, device, flags):
        points = work.groups * -(-work.height // tile) * -(-work.width // tile) * (tile + 2) ** 2
        counts[f"{prefix}winograd"] = points * work.channels * work.filters * wide
        counts["transform"] = points * (work.channels + work.filters) * wide
        # The transformed weights are larger, and in int8 they take 16 bits.
        counts["weight"] *= (tile + 2) ** 2 / work.taps * (1 + int8)
        counts |= {"depth": work.channels, "launch": 3}
    elif work.kernel == "gemm":
        counts[f"{prefix}gemm"] = work.macs * wide
        counts["pack"] = work.macs / work.filters * wide
        counts["launch"] = 1 if device.is_gpu else 2
    elif work.kernel == "depthwise":
        counts[f"{prefix}depthwise"] = work.macs * wide
    elif work.kernel == "dense":
        counts["int8_gemm" if int8 else "dense"] = work.macs * wide
    else:
        counts["scalar"] += work.macs
    # A CPU runs each group as a convolution of its own.
    groups = work.groups if work.kernel == "gemm" and not device.is_gpu else 1
    counts["launch"] = counts["launch"] * groups + (work.taps > 1) + int8
    return counts


def _winograd_tile(work: NcnnWork, device: NcnnDevice, flags: NcnnFlags) -> int:
    """The side of the output tile that ncnn chooses, or 0 if it does not use Winograd."""
    if not (work.height and flags.masked(work.mask).winograd):
        return 0
    fewer, more = sorted((work.channels, work.filters))
    if device.is_gpu:
        return 4 * (work.groups == 1 and fewer >= 16)
    if work.int8:
        return 4 * (fewer >= 8)
    fp16 = precision(work, device, flags) == "float16"
    if not fp16 and device.fp16 and flags.masked(work.mask).fp16_storage:
        return 0
    least = 16 if fp16 else 8
    return 0 if more < least else 6 if more <= 128 else 4 if fewer >= least else 2


def _with_transfers(
    rows: list[dict[str, float]], works: Sequence[NcnnWork], stays: list[bool]
) -> list[dict[str, float]]:
    """A stretch of layers on the CPU waits for the GPU, fetches its input and sends its output back.

    The run's own input and output travel too.
    """
    rows = [row if own else {} for row, own in zip(rows, stays, strict=True)]
    places = [False, *stays, False]
    for index, (row, work) in enumerate(zip(rows, works, strict=True)):
        before, here, after = places[index : index + 3]
        row["transfer"] = here * ((not before) * work.reads + (not after) * work.writes)
        row["wait"] = here and not after and index + 1 < len(works)
    rows[0]["start"] = any(stays)
    return rows
