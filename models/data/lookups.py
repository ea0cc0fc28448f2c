"""Checking the indices that data gives a model, such as token numbers, against the tables that they read."""

from collections.abc import Iterator
from dataclasses import replace

from npubench.errors import InputError
from npubench.models.data.dataset import Dataset, Sample
from npubench.models.executor import Executor
from npubench.models.graph import Graph, Node, Tensors

_ALONG_AN_AXIS = ("Gather", "GatherElements", "ScatterElements")
_ALONG_LEADING_AXES = ("GatherND", "ScatterND")
# Layers through which a float input is still an index that the user wrote.
_CARRYING = ("Cast", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def with_checked_lookups(data: Dataset, graph: Graph) -> Dataset:
    """`data` itself, unless its values choose rows of a table."""
    direct, lookups = set(graph.inputs), []
    for node in graph.nodes:
        reads = [name for name in node.reads if name not in graph.constants]
        if node.domain or not all(name in graph.specs for name in (*reads, *filter(None, node.outputs))):
            continue
        if node.op in (*_ALONG_AN_AXIS, *_ALONG_LEADING_AXES) and node.inputs[1] in direct:
            lookups.append(node)
        # Only these are cheap enough to compute a second time.
        is_light = node.op in _CARRYING or not any(
            graph.specs[name].is_float for name in node.outputs if name
        )
        if is_light and direct.issuperset(reads):
            direct.update(node.outputs)
    return _Checked(data, graph, lookups) if lookups else data


class _Checked(Dataset):
    def __init__(self, data: Dataset, graph: Graph, lookups: list[Node]) -> None:
        self._data, self.origin, self.synthetic = data, data.origin, data.synthetic
        # In graph order, so that no index is computed by a lookup that has yet to be checked.
        self._lookups = [
            (replace(node, attributes={}), _sizes(node, graph), graph.computing([node.inputs[1]]))
            for node in lookups
        ]

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Sample]:
        executors = [Executor(part, threads=1) if part.nodes else None for _, _, part in self._lookups]
        for position, sample in enumerate(self._data):
            for (node, sizes, _), executor in zip(self._lookups, executors, strict=True):
                self._check(position, node, sizes, executor.run(sample.feeds) if executor else sample.feeds)
            yield sample

    def digest(self) -> str:
        return self._data.digest()

    def _check(self, position: int, node: Node, sizes: tuple[int, ...], tensors: Tensors) -> None:
        for size, indices in zip(sizes, tensors[node.inputs[1]].reshape(-1, len(sizes)).T, strict=True):
            if outside := indices[(indices < -size) | (indices >= size)].tolist():
                raise InputError(
                    f"Sample {position} (counting from 0) of {self.origin} gives the layer {node.name!r} the "
                    f"index {outside[0]}, but its table has entries 0 to {size - 1}. Check that the data was "
                    "made for this model, with its own tokenizer."
                )


def _sizes(node: Node, graph: Graph) -> tuple[int, ...]:
    """Of the axes that one index picks from."""
    table = node.inputs[0]
    shape = graph.constants[table].shape if table in graph.constants else graph.specs[table].shape
    if node.op in _ALONG_AN_AXIS:
        return (shape[node.attributes.get("axis", 0)],)
    first = node.attributes.get("batch_dims", 0)
    return shape[first : first + graph.specs[node.inputs[1]].shape[-1]]
