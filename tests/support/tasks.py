"""Tasks bound to outputs that only have shapes."""

from types import SimpleNamespace

import numpy as np

from npubench.bench.tasks import task_type
from npubench.bench.tasks.base import TaskSetup
from npubench.models.data.settings import Preprocess
from npubench.models.graph import TensorSpec


def bound(kind, trained=True, **shapes):
    specs = {name: TensorSpec(name, shape, np.dtype(np.float32)) for name, shape in shapes.items()}
    graph = SimpleNamespace(specs=specs, outputs=list(specs))
    setup = TaskSetup(graph, graph.outputs, Preprocess(), trained=trained)
    return task_type(kind)(kind, task_type(kind).settings_type(kind=kind), setup)
