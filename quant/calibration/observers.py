"""Streaming calibration data through the float graph, to gather each tensor's statistics."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

import numpy as np
from threadpoolctl import threadpool_limits

from npubench.models.builder import GraphBuilder, Operand
from npubench.models.data.dataset import Dataset
from npubench.models.executor import Executor
from npubench.models.graph import Array, Graph, Tensors, TensorSpec
from npubench.quant.calibration.statistics import BatchSummary, Detail, Statistics, as_row
from npubench.quant.threads import map_in_order

# Each batch in flight holds one inference's tensors.
_MOST_BATCHES_AT_ONCE = 4
# No tensor has this name.
_ROWS = ""

#: Gives a sample's tensors in turn, by name, using up to that many threads.
Stream = Callable[[Tensors, int], Iterable[tuple[str, Array]]]


@dataclass(frozen=True)
class ObserverSettings:
    """What to measure of one tensor.

    `floor` says that the tensor is never negative, which saves looking for its smallest value.
    """

    detail: Detail
    momentum: float
    floor: bool = False


def gather_statistics(
    model: Graph | Stream,
    observed: Mapping[str, ObserverSettings],
    samples: Dataset,
    batch_size: int,
    threads: int,
) -> dict[str, Statistics]:
    """Run the samples through the float model, and return each observed tensor's statistics.

    Memory does not depend on the number of samples, nor the result on `threads`.
    """
    at_once = min(threads, _MOST_BATCHES_AT_ONCE, -(-len(samples) // batch_size))
    # Whole inferences side by side use the cores better than one inference split between them.
    observer = _Observer(model, observed, threads // at_once)
    remaining = (sample.feeds for sample in samples)
    batches = iter(lambda: list(islice(remaining, batch_size)), [])
    totals: dict[str, Statistics] = {}
    # BLAS's own threads would compete with these.
    with nullcontext() if isinstance(model, Graph) else threadpool_limits(1, "blas"):
        for batch in map_in_order(observer.measure, batches, at_once):
            totals = {
                name: totals[name].followed_by(seen, observer.momenta[name]) if totals else seen
                for name, seen in batch.items()
            }
    return observer.by_tensor(totals)


class _Observer:
    """The tensors that need only their extremes are measured as the rows of one, and never kept whole."""

    def __init__(self, model: Graph | Stream, observed: Mapping[str, ObserverSettings], threads: int) -> None:
        self._observed = observed
        inputs = model.inputs if isinstance(model, Graph) else ()
        self._whole = {name: own for name, own in observed.items() if own.detail or name in inputs}
        self._reduced = {name: own for name, own in observed.items() if name not in self._whole}
        self.momenta: dict[str, float | Array] = {name: own.momentum for name, own in self._whole.items()}
        self.momenta[_ROWS] = np.array([own.momentum for own in self._reduced.values()])
        self._run = (
            _reducing_graph(model, self._whole, self._reduced, threads)
            if isinstance(model, Graph)
            else partial(_reducing_stream, model, self._whole, self._reduced, threads)
        )

    def measure(self, batch: list[Tensors]) -> dict[str, Statistics]:
        summaries = {name: BatchSummary(own.detail) for name, own in self._whole.items()}
        summaries[_ROWS] = BatchSummary(Detail.EXTREMES)
        with np.errstate(all="ignore"):
            for feeds in batch:
                tensors, extremes = self._run(feeds)
                for name in self._whole:
                    summaries[name].first_pass(as_row(tensors[name]))
                summaries[_ROWS].add_extremes(*extremes.reshape(-1, 2).T.copy())
            twice = [name for name, own in self._whole.items() if own.detail >= Detail.DEVIATION]
            for feeds in reversed(batch) if twice else ():
                tensors = tensors if feeds is batch[-1] else self._run(feeds)[0]
                for name in twice:
                    summaries[name].second_pass(as_row(tensors[name]))
            return {name: summary.statistics() for name, summary in summaries.items()}

    def by_tensor(self, measured: dict[str, Statistics]) -> dict[str, Statistics]:
        rows = {name: measured[_ROWS].extremes_of(row) for row, name in enumerate(self._reduced)}
        return {name: rows.get(name) or measured[name] for name in self._observed}


def _reducing_stream(
    stream: Stream,
    whole: Mapping[str, ObserverSettings],
    reduced: Mapping[str, ObserverSettings],
    threads: int,
    feeds: Tensors,
) -> tuple[Tensors, Array]:
    """The tensors in `whole`, and the smallest and largest value of each in `reduced`."""
    tensors, extremes = {}, {}
    for name, values in chain(feeds.items(), stream(feeds, threads)):
        if name in whole:
            tensors[name] = values
        elif name in reduced:
            row = as_row(values)
            # Passing over NaN, as the graph's reductions do.
            extremes[name] = 0 if reduced[name].floor else np.fmin.reduce(row[0]), np.fmax.reduce(row[0])
    return tensors, np.array([extremes[name] for name in reduced], np.float32)


def _reducing_graph(
    graph: Graph, whole: Mapping[str, ObserverSettings], reduced: Mapping[str, ObserverSettings], threads: int
) -> Callable[[Tensors], tuple[Tensors, Array]]:
    """The same, with the extremes found inside the graph, while a tensor is in cache."""
    builder = GraphBuilder(graph.opset, reserved=graph.names(), sharing=True)
    builder.graph = replace(graph, nodes=[], constants=dict(graph.constants))
    extremes = {}
    for node in graph.nodes:
        builder.graph.nodes.append(node)
        for name in reduced.keys() & node.outputs:
            extremes[name] = _extremes(builder, graph.specs[name], reduced[name].floor)
    ends = (end for name in reduced for end in extremes[name])
    joined = builder.add("Concat", np.zeros(0, np.float32), *ends, axis=0)
    outputs = [*(name for name in whole if name not in graph.inputs), joined]
    executor = Executor(builder.finish(outputs), threads, in_order=True)

    def run(feeds: Tensors) -> tuple[Tensors, Array]:
        tensors = feeds | executor.run(feeds)
        return tensors, tensors[joined]

    return run


def _extremes(builder: GraphBuilder, spec: TensorSpec, floor: bool) -> tuple[Operand, Operand]:
    zero = np.zeros(1, np.float32)
    if not spec.size:
        return zero, zero
    name = spec.name if spec.dtype == np.float32 else builder.cast(spec.name, np.float32)
    if floor and len(spec.shape) == 4:
        # Pooling reads a convolution's output in ONNX Runtime's blocked layout, which saves reordering it.
        name = builder.add("GlobalMaxPool", name)
    flat = builder.reshape(name, [-1])
    smallest = zero if floor else builder.reduce("ReduceMin", flat, [0])
    return smallest, builder.reduce("ReduceMax", flat, [0])
