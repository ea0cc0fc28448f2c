"""Running one layer in float."""

from collections.abc import Mapping

import numpy as np

from npubench.models.executor import Executor
from npubench.models.graph import Array, Graph, Tensors


class FloatLayer:
    """A `lone_graph` on ONNX Runtime. Each run takes one thread, and several may go at once."""

    def __init__(self, graph: Graph, optimise: bool = True) -> None:
        self._inputs = graph.inputs
        self._executor = Executor(graph, 1, optimise=optimise, pooled=False)

    def run(self, tensors: Mapping[str, Array]) -> Tensors:
        """The layer's outputs, from its inputs among `tensors`."""
        # numpy's arithmetic turns a tensor with no axes into a plain number.
        return self._executor.run({name: np.asarray(tensors[name]) for name in self._inputs})
