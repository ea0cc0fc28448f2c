"""One backend, built and loaded in a worker."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from npubench.bench.harness.cache import ArtifactCache
from npubench.bench.harness.lane import Lane
from npubench.bench.settings import family, select_backends
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.errors import InputError


def one_backend(name: str) -> str:
    """The one backend that a name stands for. A family stands for its first."""
    names = select_backends(name)
    if family(names[0]) == name:
        return names[0]
    if len(names) > 1:
        raise InputError(f"--backend takes one backend here. Choose from {', '.join(names)}.")
    return names[0]


@contextmanager
def loaded(
    backend: str, workload: PreparedWorkload, options: Mapping[str, Any], threads: int, timeout: float
) -> Iterator[Lane]:
    """Build and load a backend in a worker, with the artifact and the cache that `bench run` would use."""
    with ArtifactCache() as cache, closing(Lane(backend, threads, timeout)) as lane:
        lane.probe(options)
        lane.compile(workload.model, workload.calibration, cache)
        lane.load()
        yield lane
