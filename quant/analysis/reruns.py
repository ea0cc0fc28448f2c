"""What the outputs lose when the error of some layers is put into the float model."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Literal

from npubench.models.graph import Tensors
from npubench.quant.analysis.groups import Group
from npubench.quant.analysis.isolation import Probe, clipped, moved, stored, weights
from npubench.quant.analysis.layerwise import Layerwise
from npubench.quant.analysis.losses import Loss, LossMeter
from npubench.quant.analysis.target import AnalysisTarget
from npubench.quant.calibration.observers import map_in_order

#: A layer's whole error, what storing its output does, or what clipping alone does.
Part = Literal["own", "storage", "clipping"]


class Reruns:
    """Sites go by their index in `target.sites`. `probes` stand for that many `samples`, and `alone` has
    their tensors with the error of the layer that writes each, and no other.
    """

    def __init__(
        self,
        target: AnalysisTarget,
        probes: Sequence[Probe],
        alone: Sequence[Tensors],
        samples: int,
        states: Collection[str],
        threads: int,
    ) -> None:
        self._target, self._states, self._threads = target, states, threads
        self._probes = list(zip(probes, alone, weights(probes, samples), strict=True))
        self._model = Layerwise(target.graph, target.sites, threads)

    def losses(
        self, jobs: Sequence[tuple[Group, Part]], on_run: Callable[[], None] = lambda: None
    ) -> dict[tuple[Group, Part], Loss]:
        """What the outputs lose by that part of the error of each group of sites."""
        meters = {job: LossMeter(self._target.graph, self._states) for job in jobs}

        def measure(alone: Tensors, weight: int, clean: Tensors, job: tuple[Group, Part]) -> None:
            edit = partial(_edit, self._target, job[1], alone, clean)
            meters[job].add(clean, self._model.rerun(clean, dict.fromkeys(job[0], edit)), weight)

        for probe, alone, weight in self._probes if jobs else ():
            clean = self._model.run(probe.feeds)
            for _ in map_in_order(partial(measure, alone, weight, clean), jobs, self._threads):
                on_run()
        return {job: meter.loss() for job, meter in meters.items()}


def _edit(target: AnalysisTarget, part: Part, alone: Tensors, clean: Tensors, results: Tensors) -> Tensors:
    if part != "own":
        return stored(target, results) if part == "storage" else clipped(target, results)
    return {
        name: alone[name] if values is clean[name] else moved(values, clean[name], alone[name])
        for name, values in results.items()
    }
