"""Each layer's local error. All probes pass one layer before the next is built, to keep memory small."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from npubench.models.executor import Executor
from npubench.models.graph import Graph, Tensors
from npubench.quant.analysis.fused_layers import FusedLayer, last_readers
from npubench.quant.analysis.isolation import Probe, weights, with_local_error
from npubench.quant.analysis.layers import LayerMetrics, Report
from npubench.quant.analysis.losses import repeated
from npubench.quant.analysis.meters import Baseline
from npubench.quant.analysis.target import AnalysisTarget
from npubench.quant.metrics.outputs import Distance
from npubench.quant.threads import map_in_order

_FEWEST_THREADED_VALUES = 10_000


def measure_local_errors(
    target: AnalysisTarget,
    layers: Sequence[LayerMetrics],
    probes: Sequence[Probe],
    samples: int,
    kept: int,
    threads: int,
    report: Report,
) -> list[Tensors]:
    """Fill in each layer's local error, weight error and profile.

    Returns, for each of the first `kept` probes, every layer's outputs with that layer's error alone.
    """
    metrics, last = {layer.fused.tensor: layer for layer in layers}, last_readers(target.layers)
    live, counts = [dict(probe.feeds) for probe in probes], weights(probes, samples)
    alone = [Tensors() for _ in probes[:kept]]
    with ThreadPoolExecutor(threads) as pool:
        for index, trial in enumerate(map_in_order(partial(_Trial, target), target.layers, 1)):
            report("Running each layer alone", index, len(target.layers))
            fused = target.layers[index]
            each: Any = pool.map if _is_worth_threads(target.graph, fused) else map
            if layer := metrics.get(fused.tensor):
                outputs, local, weight = zip(*each(partial(trial.measure, layer), live, probes), strict=True)
                layer.local = sum(map(repeated, local, counts), Distance())
                layer.weight = sum(map(repeated, weight, counts), Distance()) if weight[0] else None
                for tensors, found in zip(alone, outputs, strict=False):
                    tensors |= found
            else:
                list(each(trial.advance, live))
            for name in (name for name in (*fused.inputs, *fused.outputs) if last.get(name, -1) <= index):
                for clean in live:
                    clean.pop(name, None)
    return alone


def _is_worth_threads(graph: Graph, fused: FusedLayer) -> bool:
    """On small tensors, threads mostly wait for each other's turn in Python."""
    return not fused.tensor or graph.specs[fused.tensor].size >= _FEWEST_THREADED_VALUES


class _Trial:
    """One layer in float, on the chip, and in float with the chip's weights."""

    def __init__(self, target: AnalysisTarget, fused: FusedLayer) -> None:
        self._target, self._fused, self._in_float = target, fused, fused.in_float(target.graph)
        measured = bool(fused.nodes and fused.tensor)
        self._lowered = target.lowered(fused) if measured else None
        rounded = target.with_stored_weights(fused) if measured else None
        self._rounded = Executor(rounded, threads=1) if rounded else None

    def advance(self, clean: Tensors) -> None:
        clean |= self._in_float(clean)

    def measure(
        self, metrics: LayerMetrics, clean: Tensors, probe: Probe
    ) -> tuple[Tensors, Distance, Distance | None]:
        self.advance(clean)
        tensor = self._fused.tensor
        metrics.profile.add(clean[tensor])
        baseline = Baseline(clean[tensor])
        outputs = with_local_error(self._target, self._fused, self._in_float, self._lowered, clean, probe)
        feeds = {name: clean[name] for name in self._fused.inputs}
        weight = baseline.distance(self._rounded.run(feeds)[tensor]) if self._rounded else None
        return outputs, baseline.distance(outputs[tensor]), weight
