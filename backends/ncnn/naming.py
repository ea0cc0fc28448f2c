"""Which of the model's tensors and nodes a converted model's blobs and layers stand for."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from npubench.backends.ncnn.binding import Binding, read_layers

if TYPE_CHECKING:
    from npubench.backends.ncnn.matching import Match


class Names:
    """The model's names for a conversion's blobs and layers.

    Matching runs the model in float32, so it is done only when a name is asked for.
    """

    def __init__(self, folder: Path, binding: Binding, threads: int = 1) -> None:
        self._folder, self._binding, self._threads = folder, binding, threads

    @cached_property
    def tensors(self) -> Mapping[str, "Match"]:
        from npubench.backends.ncnn.matching import match_blobs

        return match_blobs(self._folder, self._binding, self._threads)

    @cached_property
    def nodes(self) -> dict[str, list[str]]:
        """By layer, in graph order: the nodes that lead to its blobs from those of other layers."""
        producers = {name: node for node in self._binding.nodes for name in node.outputs}
        writers = {top: layer.name for layer in read_layers(self._folder) for top in layer.tops}
        owners: dict[str, str] = {}
        for tensor in (name for name in producers if name in self.tensors):
            waiting = [tensor]
            while waiting:
                node = producers[waiting.pop()]
                if node.name not in owners:
                    owners[node.name] = writers[self.tensors[tensor].blob]
                    waiting += [name for name in node.reads if name in producers and name not in self.tensors]
        nodes: dict[str, list[str]] = {}
        for node in self._binding.nodes:
            if node.name in owners:
                nodes.setdefault(owners[node.name], []).append(node.name)
        return nodes

    def by_node(self, counts: Mapping[str, int]) -> dict[str, int]:
        """Counts by layer, under each layer's first node. A layer that stands for none keeps its own name."""
        named: Counter[str] = Counter()
        for layer, count in counts.items():
            named[self.nodes.get(layer, [layer])[0]] += count
        return dict(named)
