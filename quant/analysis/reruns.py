"""The float model run a layer at a time, so that a run can start at the layer whose error is put in."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Literal

from npubench.models.graph import Tensors
from npubench.quant.analysis.alone import LoneLayer, Probe, moved, weights
from npubench.quant.analysis.groups import Group
from npubench.quant.analysis.losses import Loss, LossMeter
from npubench.quant.analysis.sites import last_readers
from npubench.quant.analysis.target import Target
from npubench.quant.calibration import map_in_order

#: A layer's whole error, what storing its output does, or what clipping alone does.
Part = Literal["own", "storage", "clipping"]


class Reruns:
    """Sites go by their index in `target.sites`. `probes` stand for that many `samples`, and `alone` has
    their tensors with the error of the layer that writes each, and no other.
    """

    def __init__(
        self,
        target: Target,
        probes: Sequence[Probe],
        alone: Sequence[Tensors],
        samples: int,
        states: Collection[str],
        threads: int,
    ) -> None:
        self._graph, self._states, self._threads = target.graph, states, threads
        self._probes = list(zip(probes, alone, weights(probes, samples), strict=True))
        self._layers = list(map_in_order(partial(LoneLayer, target), target.sites, threads))
        self._last_reader = last_readers(target.sites)

    def losses(
        self, jobs: Sequence[tuple[Group, Part]], on_run: Callable[[], None] = lambda: None
    ) -> dict[tuple[Group, Part], Loss]:
        """What the outputs lose by that part of the error of each group of sites."""
        meters = {job: LossMeter(self._graph, self._states) for job in jobs}

        def measure(alone: Tensors, weight: int, clean: Tensors, job: tuple[Group, Part]) -> None:
            edits = {index: partial(_edit, self._layers[index], job[1], alone, clean) for index in job[0]}
            meters[job].add(clean, self._rerun(clean, edits), weight)

        for probe, alone, weight in self._probes if jobs else ():
            clean = dict(probe.feeds)
            for layer in self._layers:
                clean |= layer.in_float(clean)
            for _ in map_in_order(partial(measure, alone, weight, clean), jobs, self._threads):
                on_run()
        return {job: meter.loss() for job, meter in meters.items()}

    def _rerun(self, clean: Tensors, edits: Mapping[int, Callable[[Tensors], Tensors]]) -> Tensors:
        """The outputs that the edits change. Only the layers that read something changed run again."""
        changed: Tensors = {}
        for index in range(min(edits), len(self._layers)):
            layer = self._layers[index]
            if any(name in changed for name in layer.site.inputs):
                results = layer.in_float({name: changed.get(name, clean[name]) for name in layer.site.inputs})
            elif index in edits:
                results = {name: clean[name] for name in layer.site.outputs}
            else:
                continue
            changed |= edits[index](results) if index in edits else results
            for name in layer.site.inputs:
                if self._last_reader[name] == index and name not in self._graph.outputs:
                    changed.pop(name, None)
        return {name: changed[name] for name in self._graph.outputs if name in changed}


def _edit(layer: LoneLayer, part: Part, alone: Tensors, clean: Tensors, results: Tensors) -> Tensors:
    if part != "own":
        return layer.stored(results) if part == "storage" else layer.clipped(results)
    return {
        name: alone[name] if values is clean[name] else moved(values, clean[name], alone[name])
        for name, values in results.items()
    }
