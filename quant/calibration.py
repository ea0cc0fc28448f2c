"""Streaming calibration data through the float graph, to gather each tensor's statistics."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

import numpy as np

from npubench.models.builder import GraphBuilder, Operand
from npubench.models.data.dataset import Dataset
from npubench.models.executor import Executor
from npubench.models.graph import Array, Graph, Tensors, TensorSpec
from npubench.quant.statistics import BatchSummary, Detail, Statistics, as_row

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# Each batch in flight holds one inference's tensors.
_MOST_BATCHES_AT_ONCE = 4


@dataclass(frozen=True)
class Watch:
    """`floor` says that the tensor is never negative, which saves looking for its smallest value."""

    detail: Detail
    momentum: float
    floor: bool = False


def gather_statistics(
    graph: Graph,
    watches: Mapping[str, Watch],
    samples: Dataset,
    batch_size: int,
    threads: int,
    optimise: bool = True,
) -> dict[str, Statistics]:
    """Memory does not depend on the number of samples, nor the result on `threads`."""
    at_once = min(threads, _MOST_BATCHES_AT_ONCE, -(-len(samples) // batch_size))
    # Whole inferences side by side use the cores better than one inference split between them.
    observer = _Observer(graph, watches, threads // at_once, optimise)
    remaining = (sample.feeds for sample in samples)
    batches = iter(lambda: list(islice(remaining, batch_size)), [])
    totals: dict[str, Statistics] = {}
    for batch in map_in_order(observer.measure, batches, at_once):
        totals = {
            name: totals[name].followed_by(seen, observer.momenta[name]) if totals else seen
            for name, seen in batch.items()
        }
    return observer.by_tensor(totals)


def map_in_order(
    function: Callable[[_Item], _Result], items: Iterable[_Item], workers: int
) -> Iterator[_Result]:
    """Like `Executor.map`, but reading `items` only as far ahead as the workers need."""
    pending: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class _Observer:
    """Extremes are found inside the graph, while a tensor is in cache. Anything more is left to numpy.

    The tensors that need only their extremes are measured as the rows of one.
    """

    def __init__(self, graph: Graph, watches: Mapping[str, Watch], threads: int, optimise: bool) -> None:
        self._watches = watches
        self._whole = [name for name, watch in watches.items() if watch.detail or name in graph.inputs]
        whole = set(self._whole)
        self._reduced = [name for name in watches if name not in whole]
        builder = GraphBuilder(graph.opset, reserved=graph.names(), sharing=True)
        builder.graph = replace(graph, nodes=[], constants=dict(graph.constants))
        reduced, extremes = set(self._reduced), {}
        for node in graph.nodes:
            builder.graph.nodes.append(node)
            for name in reduced.intersection(node.outputs):
                extremes[name] = _extremes(builder, graph.specs[name], watches[name].floor)
        outputs = [name for name in self._whole if name not in graph.inputs]
        self.momenta: dict[str, float | Array] = {name: watches[name].momentum for name in self._whole}
        if extremes:
            self._extremes = builder.add(
                "Concat", *(end for name in self._reduced for end in extremes[name]), axis=0
            )
            outputs.append(self._extremes)
            self.momenta[self._extremes] = np.array([watches[name].momentum for name in self._reduced])
        self._executor = (
            Executor(builder.finish(outputs), threads, in_order=True, optimise=optimise) if outputs else None
        )

    def measure(self, batch: list[Tensors]) -> dict[str, Statistics]:
        summaries = {name: BatchSummary(self._watches[name].detail) for name in self._whole}
        if self._reduced:
            summaries[self._extremes] = BatchSummary(Detail.EXTREMES)
        with np.errstate(all="ignore"):
            for feeds in batch:
                tensors = self._run(feeds)
                for name in self._whole:
                    summaries[name].first_pass(as_row(tensors[name]))
                if self._reduced:
                    summaries[self._extremes].add_extremes(*tensors[self._extremes].reshape(-1, 2).T.copy())
            twice = [name for name in self._whole if summaries[name].detail >= Detail.DEVIATION]
            for feeds in reversed(batch) if twice else ():
                tensors = tensors if feeds is batch[-1] else self._run(feeds)
                for name in twice:
                    summaries[name].second_pass(as_row(tensors[name]))
            return {name: summary.statistics() for name, summary in summaries.items()}

    def by_tensor(self, measured: dict[str, Statistics]) -> dict[str, Statistics]:
        rows = {name: measured[self._extremes].extremes_of(row) for row, name in enumerate(self._reduced)}
        return {name: rows.get(name) or measured[name] for name in self._watches}

    def _run(self, feeds: Tensors) -> Tensors:
        return feeds | self._executor.run(feeds) if self._executor else feeds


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
