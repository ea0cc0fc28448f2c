"""Checking the indices and lengths that data gives a model, such as token numbers, against their bounds."""

from collections.abc import Iterator
from dataclasses import dataclass

from npubench.errors import InputError
from npubench.models.data.dataset import Dataset, DerivedDataset, Sample
from npubench.models.executor import Executor
from npubench.models.graph import Graph, Node

_ALONG_AN_AXIS = ("Gather", "GatherElements", "ScatterElements")
_ALONG_LEADING_AXES = ("GatherND", "ScatterND")
_RECURRENT = ("GRU", "LSTM", "RNN")
# Which input of each operator has bounds.
_BOUNDED = dict.fromkeys((*_ALONG_AN_AXIS, *_ALONG_LEADING_AXES), 1) | dict.fromkeys(_RECURRENT, 4)
# Layers through which a float input is still an index that the user wrote.
_CARRYING = ("Cast", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class _Lookup:
    """`indices` computes them from the model's inputs. `bounds` has a range for each part of one index."""

    layer: str
    indices: Graph
    bounds: list[range]


def with_checked_lookups(data: Dataset, graph: Graph) -> Dataset:
    """The dataset, with bounds checks if its values choose rows of a table or steps of a sequence."""
    direct, lookups = set(graph.inputs), []
    for node in graph.nodes:
        reads = [name for name in node.reads if name not in graph.constants]
        outputs = [name for name in node.outputs if name]
        if node.domain or not all(name in graph.specs for name in (*reads, *outputs)):
            continue
        if node.op in _BOUNDED and (indices := node.input(_BOUNDED[node.op])) in direct:
            lookups.append(_Lookup(node.name, graph.subgraph([indices]), _bounds(node, graph)))
        # Only these are cheap enough to compute a second time.
        is_light = node.op in _CARRYING or not any(graph.specs[name].is_float for name in outputs)
        if is_light and direct.issuperset(reads):
            direct.update(outputs)
    return _Checked(data, lookups) if lookups else data


class _Checked(DerivedDataset):
    """`lookups` are in graph order, so no index is computed by a lookup that has yet to be checked."""

    def __init__(self, data: Dataset, lookups: list[_Lookup]) -> None:
        super().__init__(data)
        self._lookups = lookups

    def __iter__(self) -> Iterator[Sample]:
        executors = [Executor(each.indices, 1) if each.indices.nodes else None for each in self._lookups]
        for position, sample in enumerate(self._data):
            for lookup, executor in zip(self._lookups, executors, strict=True):
                tensors = executor.run(sample.feeds) if executor else sample.feeds
                parts = tensors[lookup.indices.outputs[0]].reshape(-1, len(lookup.bounds)).T
                for bound, values in zip(lookup.bounds, parts, strict=True):
                    if outside := values[(values < bound.start) | (values >= bound.stop)].tolist():
                        raise InputError(
                            f"Sample {position} (counting from 0) of {self.origin} gives the layer "
                            f"{lookup.layer!r} the index or length {outside[0]}, but it takes 0 to "
                            f"{bound.stop - 1}. Check that the data was made for this model."
                        )
            yield sample


def _bounds(node: Node, graph: Graph) -> list[range]:
    table = node.inputs[0]
    shape = graph.constants[table].shape if table in graph.constants else graph.specs[table].shape
    if node.op in _RECURRENT:
        return [range(shape[node.attributes.get("layout", 0)] + 1)]
    if node.op in _ALONG_AN_AXIS:
        sizes = [shape[node.attributes.get("axis", 0)]]
    else:
        first = node.attributes.get("batch_dims", 0)
        sizes = list(shape[first : first + graph.specs[node.inputs[1]].shape[-1]])
    return [range(-size, size) for size in sizes]
