"""The estimate for one .param on one CPU or GPU."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import numpy as np

from npubench.findings import name_some
from npubench.quant.cost.caveats import (
    NOTICEABLE,
    UNMODELLED,
    Doubt,
    may_be_far_slower,
    unfitted_precisions,
    unlike_the_fitted,
)
from npubench.quant.cost.estimate import CostEstimate, CostModel, LayerEstimate, peak_bytes
from npubench.quant.cost.ncnn.device import NcnnDevice
from npubench.quant.cost.ncnn.layers import ALIKE, FREE, NcnnWork, Shapes, layer_work
from npubench.quant.cost.ncnn.timing import (
    BOUNDS,
    NcnnDemand,
    demand,
    element_bytes,
    on_gpu,
    precision,
    weight_bytes,
)
from npubench.quant.targets.ncnn.masks import NcnnFlags
from npubench.quant.targets.ncnn.param import NcnnLayer

# Another thread count is worth a word if it is this many times as fast.
_MUCH_FASTER = 1.3


class NcnnCostModel(CostModel):
    """One .param as ncnn would run it on one device.

    `threads` of None is ncnn's own count. `nodes` has the ONNX nodes that each layer stands for.
    """

    device: NcnnDevice
    works: list[NcnnWork]
    demand: NcnnDemand

    def __init__(
        self,
        layers: Sequence[NcnnLayer],
        shapes: Shapes,
        device: NcnnDevice,
        threads: int | None,
        flags: NcnnFlags,
        nodes: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self._all_layers, self._shapes, self.device, self._flags = layers, shapes, device, flags
        self._threads, self._nodes = threads or device.big_cores, nodes or {}
        self.batch = max((shape[0] for shape in shapes.values()), default=1)
        # A net that only passes its input on still has to be run.
        self._layers = [layer for layer in layers if layer.type not in FREE] or list(layers[-1:])
        self.works = [layer_work(layer, shapes) for layer in self._layers]
        self._precisions = [precision(work, device, self._flags) for work in self.works]
        self.demand = demand(self.works, device, self._threads, self._flags)
        self._ms = self.demand.ms(device.parameters)

    def estimate(self) -> CostEstimate:
        device, flags, layers = self.device, self._flags, []
        parts = np.array(self.demand.parts_ms(device.parameters)).T.tolist()
        for index, (layer, work, own) in enumerate(zip(self._layers, self.works, parts, strict=True)):
            sources = tuple(self._nodes.get(layer.name, ()))
            layers.append(
                LayerEstimate(
                    name=sources[0] if sources else layer.name,
                    op=layer.type,
                    nodes=sources,
                    precision=self._precisions[index],
                    ms=sum(own),
                    bound=BOUNDS[own.index(max(own))],
                    parts_ms=dict(zip(BOUNDS, own, strict=True)),
                    macs=work.macs,
                    weight_bytes=weight_bytes(work, device, flags),
                    ddr_bytes=round(self.demand.ddr_bytes[index]),
                )
            )
        doubts = self._doubts([layer.name for layer in layers])
        return CostEstimate.of(
            device, layers, doubts, self._peak_bytes(), None if device.is_gpu else self._threads
        )

    def _doubts(self, names: list[str]) -> Iterator[Doubt]:
        device, works, ms = self.device, self.works, self._ms
        yield from self._about_the_host(names) if device.is_gpu else self._about_the_threads()
        yield from (Doubt(message, 1, 1) for message in device.evidence.caveats)
        if unknown := sorted({work.op for work in works if work.kernel == "unknown"}):
            yield may_be_far_slower(f"Only one pass over the data of {name_some(unknown)} is counted.")
        operators = ["" if work.kernel == "unknown" else work.op for work in works]
        macs = sum(work.macs for work in works)
        yield from unlike_the_fitted(device, operators, ms, macs, self.batch, ALIKE)
        fitted = [device.precision, *["int8"] * device.timed_int8]
        yield from unfitted_precisions(self._precisions, ms, fitted)
        if self._flags.bf16_storage and not (device.fp16 and self._flags.fp16_storage):
            yield Doubt("No timing with bf16 was fitted. Only its smaller blobs and weights are counted.")
        denied = [work.height > 0 and not self._flags.masked(work.mask).winograd for work in works]
        if ms[denied].sum() > NOTICEABLE * ms.sum():
            yield Doubt(
                "Every fitted timing had Winograd on. Without it, 3x3 convolutions count as others do."
            )

    def _about_the_threads(self) -> Iterator[Doubt]:
        threads, cores, timed = self._threads, self.device.big_cores, self.device.timed_threads
        others = {count: self._total_ms(count) for count in sorted({1, cores, *timed})}
        fastest = min(others, key=others.__getitem__)
        if self._ms.sum() > _MUCH_FASTER * others[fastest]:
            default = ", ncnn's default on this board," * (fastest == cores)
            faster = f"With {_count(fastest)}{default} it would take about {_time(others[fastest])}."
            yield Doubt(f"This is for {_count(threads)}. {faster}", 1, 1)
        if threads in timed:
            return
        default = ", ncnn's default on this board," * (threads == cores)
        known = " and ".join(f"{_time(others[count])} with {count}" for count in timed)
        message = f"No timing with {_count(threads)}{default} was fitted. The fitted counts give {known}."
        uncrowded = [count for count in timed if count <= cores]
        if threads > cores:
            yield Doubt(f"{message} More threads than big cores can be far slower.", higher=UNMODELLED)
        elif uncrowded and min(uncrowded) < threads < max(uncrowded):
            yield Doubt(message, 1, 1)
        else:
            yield Doubt(message)

    def _about_the_host(self, names: list[str]) -> Iterator[Doubt]:
        if left := [name for name, work in zip(names, self.works, strict=True) if not on_gpu(work)]:
            yield Doubt(
                f"{len(left)} of {len(names)} layers count as run on the CPU with {_count(self._threads)}, "
                f"with the waits and copies around them: {name_some(left)}.",
                1,
                1,
            )

    def _total_ms(self, threads: int) -> float:
        return float(demand(self.works, self.device, threads, self._flags).ms(self.device.parameters).sum())

    def _peak_bytes(self) -> int:
        size, shared, steps = element_bytes(NcnnWork(""), self.device, self._flags), dict[str, str](), []
        for layer in self._all_layers:
            reads = [shared.get(blob, blob) for blob in layer.bottoms]
            if layer.type == "Split":
                shared |= dict.fromkeys(layer.tops, reads[0])
            elif layer.type != "MemoryData":
                steps.append((reads, {top: prod(self._shapes.get(top, (0,))) * size for top in layer.tops}))
        return peak_bytes(steps)


def _count(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


def _time(ms: float) -> str:
    return f"{ms:.0f} ms" if ms >= 100 else f"{ms:.3g} ms"
