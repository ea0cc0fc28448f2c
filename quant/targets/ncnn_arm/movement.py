"""Concat and Slice. Real ncnn would give the same values, but not with their channels last in memory."""

import numpy as np

from npubench.models.graph import Array
from npubench.quant.targets.ncnn_arm.kernel import Kernel, Setup

_EVEN_SHARE = -233


def concat(setup: Setup) -> Kernel:
    """Concat, in its first blob's memory order."""

    def run(*blobs: Array) -> Array:
        first, axis = blobs[0], setup.layer.integer(0)
        # ncnn reads every blob as if it had the first one's axes.
        if any(blob.ndim != first.ndim for blob in blobs):
            return setup.in_float32(*blobs)
        shape = list(first.shape)
        shape[axis] = sum(blob.shape[axis] for blob in blobs)
        return np.concatenate(blobs, axis, out=np.empty_like(first, shape=shape))

    return run


def slice_(setup: Setup) -> Kernel | None:
    """Slice by sizes, as views."""
    sizes, axis = [int(size) for size in setup.layer.numbers(0)], setup.layer.integer(1)

    def run(x: Array) -> list[Array]:
        ends = [0]
        for index, size in enumerate(sizes):
            share = (x.shape[axis] - ends[-1]) // (len(sizes) - index)
            ends.append(ends[-1] + (share if size == _EVEN_SHARE else size))
        return np.split(x, ends[1:], axis)[:-1]

    return run if sizes and not setup.layer.numbers(2) else None
