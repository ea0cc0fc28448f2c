"""How a layer's float values are spread: overall, and between its channels."""

from math import isfinite
from threading import Lock

import numpy as np

from npubench.models.graph import Array
from npubench.quant.metrics import channel_axis

_BINS = 64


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
        axis = channel_axis(values.shape)
        rows = (
            values.reshape(1, -1)
            if axis is None
            else np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
        )
        position = (rows.reshape(-1) - self.low) * (_BINS / (self.high - self.low))
        counts = np.bincount(np.minimum(position.astype(np.uint8), _BINS - 1), minlength=_BINS)
        sizes = np.abs(rows)
        roots, live = np.sqrt(sizes, out=sizes).sum(axis=1), np.count_nonzero(rows, axis=1)
        with self._lock:
            self.counts += counts[: len(self.counts)]
            self._roots, self._live = self._roots + roots, self._live + live

    def levels(self) -> Array:
        """The typical size of each channel's values other than zero, sorted, for the channels that have any.

        It is the squared mean of square roots, which neither an outlier nor a tail of tiny values moves far.
        """
        live = (self._live > 0) & np.isfinite(self._roots)
        return np.sort((self._roots[live] / self._live[live]) ** 2)
