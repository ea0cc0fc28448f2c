"""One backend, built and loaded in a worker."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from npubench.bench.harness.cache import ArtifactCache
from npubench.bench.harness.lane import Lane
from npubench.bench.settings import select_backends
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.errors import InputError


def one_backend(name: str) -> str:
    """`ncnn` stands for its CPU backend."""
    names = select_backends("ncnn-cpu" if name == "ncnn" else name)
    if len(names) > 1:
        raise InputError(f"--backend takes one backend here. Choose from {', '.join(names)}.")
    return names[0]


@contextmanager
def loaded(
    backend: str, workload: PreparedWorkload, options: Mapping[str, Any], threads: int, timeout: float
) -> Iterator[Lane]:
    """The artifact is the one that `bench run` would use, and comes from the same cache."""
    with ArtifactCache() as cache, closing(Lane(backend, threads, timeout)) as lane:
        lane.probe(options)
        lane.compile(workload.model, workload.calibration, cache)
        lane.load()
        yield lane
