"""Checking that an ncnn model computes what the ONNX model does."""

from contextlib import closing
from pathlib import Path

from npubench.backends.ncnn.binding import Binding
from npubench.backends.ncnn.session import Engine, NcnnSession, extract
from npubench.errors import BackendError
from npubench.models.data.synthetic import RandomDataset
from npubench.models.executor import Executor
from npubench.models.graph import Graph, Tensors
from npubench.models.parity import relative_error

# A share of an output's norm. A wrong conversion is far above it, and float32's rounding far below.
_TOLERANCE = 1e-3


def random_feeds(graph: Graph) -> Tensors:
    return next(iter(RandomDataset(graph.input_specs))).feeds


def find_difference(
    graph: Graph,
    probes: list[Tensors],
    folder: Path,
    binding: Binding,
    threads: int,
    tolerance: float = _TOLERANCE,
) -> str | None:
    """A sentence on how the folder's model, run in float32 on the CPU, departs from `graph`."""
    reference = Executor(graph, threads)
    try:
        with closing(NcnnSession(folder, binding, Engine.exact(threads))) as session:
            for feeds in probes:
                expected = reference.run(feeds)
                with session.start(feeds) as extractor:
                    for port in binding.outputs:
                        actual, wanted = extract(extractor, port.blob, port.batch_axis), expected[port.name]
                        if actual.squeeze().shape != wanted.squeeze().shape:
                            return f"{port.name!r} has the shape {actual.shape} in place of {port.shape}."
                        error = relative_error(wanted.astype(float), actual.reshape(port.shape))
                        if not error <= tolerance:
                            return f"In float32, {port.name!r} differs by {error:.1%}."
    except BackendError as error:
        return str(error)
    return None
