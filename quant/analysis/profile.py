"""How a layer's float values are spread: overall, and between its channels."""

from math import isfinite
from threading import Lock

import numpy as np
from PIL import Image

from npubench.models.graph import Array
from npubench.quant.metrics.outputs import as_channels, channel_axis

_BINS = 64
_FEWEST_FOR_PILLOW = 1 << 16


class Profile:
    """`counts` are of equal bins from `low` to `high`, and empty if those are not finite."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high if high > low else low + max(1, abs(low))
        self.counts = np.zeros(_BINS if isfinite(high - low) else 0, np.int64)
        self._roots: Array = np.zeros(1)
        self._live: Array = np.zeros(1)
        self._lock = Lock()

    @np.errstate(all="ignore")
    def add(self, values: Array) -> None:
        rows = as_channels(values, channel_axis(values.shape))
        scratch = rows - self.low
        scratch *= _BINS / (self.high - self.low)
        counts = _count_bytes(scratch.astype(np.uint8).ravel())
        counts[_BINS - 1] += counts[_BINS:].sum()
        roots = np.einsum("ij->i", np.sqrt(np.abs(rows, out=scratch), out=scratch))
        live = np.bitwise_count(np.packbits(rows != 0, axis=1)).sum(axis=1, dtype=np.int64)
        with self._lock:
            self.counts += counts[: len(self.counts)]
            self._roots, self._live = self._roots + roots, self._live + live

    def levels(self) -> Array:
        """The typical size of each channel's values other than zero, sorted, for the channels that have any.

        It is the squared mean of square roots, which neither an outlier nor a tail of tiny values moves far.
        """
        live = (self._live > 0) & np.isfinite(self._roots)
        return np.sort((self._roots[live] / self._live[live]) ** 2)


def _count_bytes(values: Array) -> Array:
    """Pillow counts four bands side by side, four times as fast as `np.bincount`."""
    if len(values) < _FEWEST_FOR_PILLOW:
        return np.bincount(values, minlength=256)
    pixels, rest = np.split(values, [len(values) // 4 * 4])
    bands = Image.fromarray(pixels.reshape(1, -1, 4)).histogram()
    counts: Array = np.reshape(bands, (4, 256)).sum(axis=0) + np.bincount(rest, minlength=256)
    return counts
