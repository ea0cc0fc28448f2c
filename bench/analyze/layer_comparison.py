"""The pass over every sample: the backend and the float model side by side, each with its own state."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, islice, zip_longest
from math import inf
from typing import Any

import numpy as np

from npubench.backends.base import Inspection
from npubench.bench.analyze.tapped_runners import TappedRunner, threads_for_each
from npubench.bench.harness.scorecard import Scorecard
from npubench.bench.progress import Progress
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.findings import Finding
from npubench.models.data.dataset import Sample
from npubench.models.executor import Executor
from npubench.models.graph import Graph, Tensors
from npubench.quant.analysis.isolation import Probe
from npubench.quant.analysis.layers import LayerFigures
from npubench.quant.analysis.meters import LayerMeter
from npubench.quant.calibration.input_ranges import RangeCheck
from npubench.quant.calibration.observers import map_in_order
from npubench.quant.metrics.outputs import distance
from npubench.quant.verdicts import MATCH_DB

_WORST_PROBES = 2


def next_state(workload: PreparedWorkload, outputs: Tensors) -> Tensors:
    return {name: outputs[source] for name, source in workload.state.items()}


class FloatRun:
    """A float model that feeds its state back."""

    def __init__(self, workload: PreparedWorkload, graph: Graph, threads: int) -> None:
        self._workload, self._executor = workload, Executor(graph, threads)
        self._state: Tensors = {}

    def run(self, sample: Sample) -> Tensors:
        """The feeds, and the graph's outputs."""
        feeds = sample.feeds | sample.carried(self._state)
        outputs = self._executor.run(feeds)
        self._state = next_state(self._workload, outputs)
        return feeds | outputs


def with_taps(view: TappedRunner) -> Graph:
    return view.graph.subgraph(
        dict.fromkeys([*view.graph.outputs, *(x.tensor for x in view.sites if x.nodes)])
    )


class LayerComparison:
    """`probes` are the samples kept for a closer look, by index: the worst, and an even spread.

    However few are taken from the start, they hold both kinds.
    """

    def __init__(self, workload: PreparedWorkload, view: TappedRunner, samples: int, probes: int) -> None:
        self._workload, self._view, self._samples, self._count = workload, view, samples, min(probes, samples)
        self.card = Scorecard(workload)
        self.layers = [
            LayerFigures(
                site, position, LayerMeter(view.target.storage(site.tensor) if view.target else None)
            )
            for position, site in enumerate(view.sites)
        ]
        self._ranges = RangeCheck(view.input_ranges)
        self._observed: list[Finding] = []
        self._spread = {int((n + 0.5) * samples / self._count) for n in range(self._count)}
        self._kept: dict[int, Probe] = {}
        self._errors: dict[int, float] = {}

    def run(self, threads: int, progress: Progress) -> None:
        workload, view, state = self._workload, self._view, Tensors()
        each = threads_for_each(workload.model.graph, threads)
        is_own_reference = workload.reference.digest == workload.model.digest
        reference = None if is_own_reference else FloatRun(workload, workload.reference.graph, threads)

        def on_backend(sample: Sample) -> tuple[Sample, Inspection]:
            seen = view.tapped(sample, sample.carried(state))
            state.update(next_state(workload, seen.tensors))
            return sample, seen

        # Side by side, each model runs ahead in a thread of its own while this one measures.
        run: Any = partial(map_in_order, workers=1) if each < threads else map
        first, second = (islice(workload.evaluation, self._samples) for _ in range(2))
        with ThreadPoolExecutor(1) as pool:
            checking = pool.submit(view.start, next(iter(workload.evaluation)))
            in_float = run(FloatRun(workload, with_taps(view), each).run, first)
            in_float = chain([next(in_float)], in_float)
        untapped, tapped = checking.result(), run(on_backend, second)
        for index in range(self._samples):
            clean, (sample, seen) = next(in_float), next(tapped)
            progress.step("Comparing layers", index, self._samples)
            if index == 0:
                self._observed += _observer_findings(untapped, seen.tensors)
            self.card.add(reference.run(sample) if reference else clean, seen.tensors)
            self.card.add_overflows(seen.overflows)
            self._ranges.add(sample.feeds)
            for layer in self.layers:
                name = layer.site.tensor
                layer.meter.add(clean[name], view.real(name, seen.tensors[name]))
            self._consider(index, clean, seen.tensors)
            del clean, seen
        view.release()

    @property
    def probes(self) -> dict[int, Probe]:
        worst = self._worst()
        spread = sorted(self._spread.difference(worst), key=lambda index: abs(index - self._samples / 2))
        others = spread[: max(self._count - len(worst), self._count // 2)]
        order = [index for pair in zip_longest(worst[: self._count - len(others)], others) for index in pair]
        return {i: replace(self._kept[i], is_worst=i in worst) for i in order if i is not None}

    def observed_findings(self) -> list[Finding]:
        """Those that bear on the verdict."""
        return [*self._observed, *self.card.findings()]

    def context_findings(self) -> Iterator[Finding]:
        return self._ranges.findings()

    def _worst(self) -> list[int]:
        return sorted(self._errors, key=lambda index: -self._errors[index])[:_WORST_PROBES]

    def _consider(self, index: int, clean: Tensors, seen: Tensors) -> None:
        graph = self._view.graph
        sqnrs = [
            distance(clean[x], seen[x]).sqnr_db for x in graph.outputs if clean[x].shape == seen[x].shape
        ]
        self._errors[index] = max((inf if np.isnan(sqnr) else -sqnr for sqnr in sqnrs), default=0)
        # Copies, because an output keeps all of its session's memory.
        self._kept[index] = Probe(
            {x: clean[x].copy() for x in graph.inputs}, {x: seen[x] for x in self._view.decodes}
        )
        self._errors = {index: self._errors[index] for index in self._worst()}
        self._kept = {i: probe for i, probe in self._kept.items() if i in self._spread or i in self._errors}


def _observer_findings(untapped: Tensors, tapped: Tensors) -> Iterator[Finding]:
    for name, values in untapped.items():
        if not np.array_equal(values, tapped[name], equal_nan=True):
            sqnr = distance(values, tapped[name]).sqnr_db if values.shape == tapped[name].shape else 0
            yield Finding(
                "observer-effect",
                f"{name} differs when the layers are tapped (SQNR {sqnr:.1f} dB), so figures above that are "
                "not those of the model as it is deployed.",
                "note" if sqnr >= MATCH_DB else "error",
            )
