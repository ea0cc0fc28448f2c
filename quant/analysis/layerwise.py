"""The float model run a layer at a time, so that a run can start at any layer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from npubench.models.data.sequence import Run
from npubench.models.graph import Graph, Tensors
from npubench.quant.analysis.fused_layers import FusedLayer, fused_layer, last_readers
from npubench.quant.analysis.work import float_work
from npubench.quant.threads import map_in_order

#: By the index of a layer, what becomes of its outputs.
Edits = Mapping[int, Callable[[Tensors], Tensors]]

# In multiply-accumulates. Below this, a call and its changes of layout cost much beside the arithmetic.
_WORK_OF_A_STRETCH = 1e8


@dataclass(frozen=True)
class _Stretch:
    """Small neighbouring layers as one. `sources` has the inputs that each output depends on."""

    indices: range
    fused: FusedLayer
    run: Run
    sources: dict[str, set[str]]


class Layerwise:
    """A float model as its fused layers, which are in execution order and compute all of `graph`."""

    def __init__(self, graph: Graph, fused_layers: Sequence[FusedLayer], threads: int) -> None:
        self._graph, self._layers, self._last_reader = graph, fused_layers, last_readers(fused_layers)
        self._runs = list(map_in_order(lambda fused: fused.in_float(graph), fused_layers, threads))
        stretches = map_in_order(self._stretch, _small_neighbours(graph, fused_layers), threads)
        self._stretches = {stretch.indices.start: stretch for stretch in stretches}

    def run(self, feeds: Tensors) -> Tensors:
        """The feeds and every layer's outputs."""
        clean = dict(feeds)
        for run in self._runs:
            clean |= run(clean)
        return clean

    def rerun(self, clean: Tensors, edits: Edits) -> Tensors:
        """The model's outputs that `edits` change. Only the layers that read something changed run again."""
        changed: Tensors = {}
        index = min(edits)
        while index < len(self._layers):
            stretch = self._stretches.get(index)
            if stretch and edits.keys().isdisjoint(stretch.indices):
                fused, run, index = stretch.fused, stretch.run, stretch.indices[-1]
                reached = [name for name, own in stretch.sources.items() if not own.isdisjoint(changed)]
            else:
                fused, run = self._layers[index], self._runs[index]
                reached = [] if changed.keys().isdisjoint(fused.inputs) else list(fused.outputs)
            inputs = {name: changed.get(name, clean[name]) for name in fused.inputs}
            results = run(inputs) if reached else clean
            if edit := edits.get(index):
                changed |= edit({name: results[name] for name in fused.outputs})
            else:
                changed |= {name: results[name] for name in reached}
            for name in fused.inputs:
                if self._last_reader[name] <= index and name not in self._graph.outputs:
                    changed.pop(name, None)
            index += 1
        return {name: changed[name] for name in self._graph.outputs if name in changed}

    def _stretch(self, indices: range) -> _Stretch:
        fused_layers, sources = [self._layers[index] for index in indices], dict[str, set[str]]()
        for fused in fused_layers:
            read = {source for name in fused.inputs for source in sources.get(name, (name,))}
            sources |= dict.fromkeys(fused.outputs, read)
        sources = {
            name: read
            for name, read in sources.items()
            if name in self._graph.outputs or self._last_reader.get(name, 0) >= indices.stop
        }
        nodes = {node.name: node for fused in fused_layers for node in fused.nodes}
        fused = fused_layer(self._graph, fused_layers[0].name, list(nodes.values()), sources)
        return _Stretch(indices, fused, fused.in_float(self._graph), sources)


def _small_neighbours(graph: Graph, fused_layers: Sequence[FusedLayer]) -> Iterator[range]:
    start, held = 0, 0.0
    for index, fused in enumerate([*fused_layers, None]):
        work = float_work(fused.graph(graph)) if fused and fused.nodes else _WORK_OF_A_STRETCH
        if held + work > _WORK_OF_A_STRETCH:
            if index - start > 1:
                yield range(start, index)
            start, held = index, 0.0
        held += work
