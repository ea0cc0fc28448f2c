"""What is measured of one layer's output, sample by sample, in constant memory."""

from math import inf, sqrt

import numpy as np

from npubench.models.graph import Array
from npubench.quant.analysis.target import Storage
from npubench.quant.metrics.outputs import Distance, distance
from npubench.quant.targets.ascend.rounding import FP16_OVERFLOW

_SUM_LENGTH = 1 << 16
# A value at or below this stands for minus infinity in a mask.
_MASK_VALUE = -1e6


class Baseline:
    """A float tensor to measure others against. This is `metrics.distance` at several times the speed: the
    error is summed by itself, in pieces that stay in cache, so float32 is enough."""

    @np.errstate(all="ignore")
    def __init__(self, values: Array) -> None:
        self._values = values.reshape(-1)
        self._pieces = [slice(start, start + _SUM_LENGTH) for start in range(0, values.size, _SUM_LENGTH)]
        self._signal = sum(_dot(self._values[piece], self._values[piece]) for piece in self._pieces)

    @np.errstate(all="ignore")
    def distance(self, candidate: Array) -> Distance:
        candidate, signal = candidate.reshape(-1), self._signal
        noise = cross = 0.0
        for piece in self._pieces:
            error = candidate[piece] - self._values[piece]
            noise += _dot(error, error)
            cross += _dot(error, self._values[piece])
        energy = signal + 2 * cross + noise
        if not (1e-20 < signal < inf and signal * 1e-3 < energy < inf):
            # The same infinity on both sides, as in a mask, is no error.
            same = np.isinf(self._values) & (self._values == candidate)
            return distance(np.where(same, 0, self._values), np.where(same, 0, candidate))
        cosine = max(-1.0, min(1.0, (signal + cross) / sqrt(signal * energy)))
        return Distance(1, cosine, noise / candidate.size, signal / candidate.size)


def _dot(a: Array, b: Array) -> float:
    return float(a @ b)


class LayerMeter:
    """The figures that cover every sample."""

    def __init__(self, storage: Storage | None) -> None:
        self.storage = storage
        self.accumulated = self.first_sample = self.activation = Distance()
        self.low, self.high = inf, -inf
        self._values = self._clipped = 0

    @np.errstate(all="ignore")
    def add(self, reference: Array, on_backend: Array) -> None:
        baseline = Baseline(reference)
        self.accumulated += baseline.distance(on_backend)
        if self.accumulated.samples == 1:
            self.first_sample = self.accumulated
        low, high = float(reference.min()), float(reference.max())
        self.low, self.high = min(self.low, low), max(self.high, high)
        self._values += reference.size
        if storage := self.storage:
            self.activation += baseline.distance(storage.store(reference))
            # Within half a step of an end, a value is rounded rather than clipped.
            floor, ceiling = storage.low - storage.step / 2, storage.high + storage.step / 2
            self._clipped += int(np.count_nonzero(reference < floor)) if low < floor else 0
            self._clipped += int(np.count_nonzero(reference > ceiling)) if high > ceiling else 0

    @property
    def clipping_rate(self) -> float:
        return self._clipped / self._values

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_mask(self) -> bool:
        return self.low <= _MASK_VALUE and self.high < FP16_OVERFLOW
