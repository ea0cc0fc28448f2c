"""Taking every sample through a network, one layer after another."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor as Pool

from npubench.models.graph import Graph, Tensors
from npubench.quant.targets.noe.plan import QuantPlan


class Walk:
    """`live` has the tensors of each sample that a later layer reads."""

    def __init__(self, plan: QuantPlan, samples: Sequence[Tensors], pool: Pool) -> None:
        self.live = [dict(feeds) for feeds in samples]
        self._unread = Counter(name for step in plan.steps for name in set(step.layer.reads))
        self._pool = pool

    def each(self, visit: Callable[[int, Tensors], object]) -> None:
        list(self._pool.map(visit, range(len(self.live)), self.live))

    def advance(self, layer: Graph, run: Callable[[int, Tensors], Tensors]) -> None:
        """`run` gives the layer's outputs from a sample's index and the layer's inputs."""
        self._unread.subtract(layer.inputs)
        finished = [name for name in layer.inputs if not self._unread[name]]

        def visit(index: int, live: Tensors) -> None:
            live.update(run(index, {name: live[name] for name in layer.inputs}))
            for name in finished:
                del live[name]

        self.each(visit)
