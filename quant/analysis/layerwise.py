"""The float model run a layer at a time, so that a run can start at any layer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from npubench.models.data.sequence import Run
from npubench.models.graph import Graph, Tensors
from npubench.quant.analysis.fused_layers import FusedLayer, last_readers, layer_site
from npubench.quant.analysis.work import float_work
from npubench.quant.threads import map_in_order

#: By the index of a site, what becomes of its outputs.
Edits = Mapping[int, Callable[[Tensors], Tensors]]

# In multiply-accumulates. Below this, a call and its changes of layout cost much beside the arithmetic.
_WORK_OF_A_STRETCH = 1e8


@dataclass(frozen=True)
class _Stretch:
    """Small neighbouring layers as one. `sources` has the inputs that each output depends on."""

    indices: range
    site: FusedLayer
    run: Run
    sources: dict[str, set[str]]


class Layerwise:
    """A float model as its fused layers, which are in execution order and compute all of `graph`."""

    def __init__(self, graph: Graph, sites: Sequence[FusedLayer], threads: int) -> None:
        self._graph, self._sites, self._last_reader = graph, sites, last_readers(sites)
        self._runs = list(map_in_order(lambda site: site.in_float(graph), sites, threads))
        stretches = map_in_order(self._stretch, _small_neighbours(graph, sites), threads)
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
        while index < len(self._sites):
            stretch = self._stretches.get(index)
            if stretch and edits.keys().isdisjoint(stretch.indices):
                site, run, index = stretch.site, stretch.run, stretch.indices[-1]
                reached = [name for name, own in stretch.sources.items() if not own.isdisjoint(changed)]
            else:
                site, run = self._sites[index], self._runs[index]
                reached = [] if changed.keys().isdisjoint(site.inputs) else list(site.outputs)
            inputs = {name: changed.get(name, clean[name]) for name in site.inputs}
            results = run(inputs) if reached else clean
            if edit := edits.get(index):
                changed |= edit({name: results[name] for name in site.outputs})
            else:
                changed |= {name: results[name] for name in reached}
            for name in site.inputs:
                if self._last_reader[name] <= index and name not in self._graph.outputs:
                    changed.pop(name, None)
            index += 1
        return {name: changed[name] for name in self._graph.outputs if name in changed}

    def _stretch(self, indices: range) -> _Stretch:
        sites, sources = [self._sites[index] for index in indices], dict[str, set[str]]()
        for site in sites:
            read = {source for name in site.inputs for source in sources.get(name, (name,))}
            sources |= dict.fromkeys(site.outputs, read)
        sources = {
            name: read
            for name, read in sources.items()
            if name in self._graph.outputs or self._last_reader.get(name, 0) >= indices.stop
        }
        nodes = {node.name: node for site in sites for node in site.nodes}
        site = layer_site(self._graph, sites[0].name, list(nodes.values()), sources)
        return _Stretch(indices, site, site.in_float(self._graph), sources)


def _small_neighbours(graph: Graph, sites: Sequence[FusedLayer]) -> Iterator[range]:
    start, held = 0, 0.0
    for index, site in enumerate([*sites, None]):
        work = float_work(site.graph(graph)) if site and site.nodes else _WORK_OF_A_STRETCH
        if held + work > _WORK_OF_A_STRETCH:
            if index - start > 1:
                yield range(start, index)
            start, held = index, 0.0
        held += work
