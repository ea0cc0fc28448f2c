"""The float model run a layer at a time, so that a run can start in the middle."""

from collections.abc import Callable, Mapping

from npubench.models.executor import Executor
from npubench.models.graph import Array, Graph, Tensors
from npubench.quant.analysis.sites import Site


class Stepper:
    """Each run takes one thread, and several may go at once."""

    def __init__(self, graph: Graph, sites: list[Site]) -> None:
        self.sites, self._outputs = sites, graph.outputs
        self._layers = [Executor(site.graph(graph), threads=1) if site.nodes else None for site in sites]
        self._constant_outputs = {x: graph.constants[x] for x in graph.outputs if x in graph.constants}
        self._last_reader = {name: index for index, site in enumerate(sites) for name in site.inputs}

    def layer(self, index: int, tensors: Mapping[str, Array]) -> Tensors:
        feeds, executor = {name: tensors[name] for name in self.sites[index].inputs}, self._layers[index]
        return executor.run(feeds) if executor else feeds

    def run(self, feeds: Tensors) -> Tensors:
        """Every stored tensor."""
        tensors = feeds | self._constant_outputs
        for index in range(len(self.sites)):
            tensors |= self.layer(index, tensors)
        return tensors

    def rerun(self, clean: Tensors, edits: Mapping[int, Callable[[Tensors], Tensors]]) -> Tensors:
        """The outputs that change when each edit is applied to the outputs of the site with that index.

        `clean` is what `run` gave. Only the layers that read something changed run again.
        """
        changed: Tensors = {}
        for index in range(min(edits), len(self.sites)):
            site = self.sites[index]
            if any(name in changed for name in site.inputs):
                results = self.layer(index, {name: changed.get(name, clean[name]) for name in site.inputs})
            elif index in edits:
                results = {name: clean[name] for name in site.outputs}
            else:
                continue
            changed |= edits[index](results) if index in edits else results
            for name in site.inputs:
                if self._last_reader[name] == index and name not in self._outputs:
                    changed.pop(name, None)
        return {name: changed[name] for name in self._outputs if name in changed}
