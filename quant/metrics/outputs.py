"""How far one tensor is from its reference, accumulated sample by sample in constant memory.

NaN and infinity are counted, and spoil every metric that they touch: none is ever replaced by a good value.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import isfinite, log10, nan, sqrt

import numpy as np

from npubench.models.graph import Array, TensorSpec

#: Stands for an infinite ratio, which JSON cannot hold.
EXACT_DB = 200.0

# A channel counts if it moves by this share of the output's range, or enough to matter as a 0-1 score.
_MATERIAL_SHARE = 0.02
_MATERIAL_SCORE = 0.05
_FEWEST_CHANNEL_VALUES = 8
_DEAD_BELOW_DB = 10.0
# More than a box and its scores would have.
_MANY_CLASSES = 16
# Below this, differences between samples are float32's own rounding.
_LEAST_SPREAD = 1e-11
_BLOCK_VALUES = 1 << 15
# BLAS shares a longer product between threads, which it then leaves spinning beside the next backend.
_SHORTEST_DOT, _LONGEST_DOT = 64, 8192

# Takes over one block: its index, the reference, the candidate and the error.
_Watcher = Callable[[int, Array, Array, Array], None]


def decibels(signal: float, noise: float) -> float:
    """A ratio of energies in decibels, within `EXACT_DB`."""
    if not (isfinite(signal) and isfinite(noise)):
        return nan
    if noise == 0 or signal == 0:
        return EXACT_DB if noise == 0 else -EXACT_DB
    return max(-EXACT_DB, min(EXACT_DB, 10 * (log10(signal) - log10(noise))))


def _blocks(*tensors: Array, axis: int | None) -> Iterator[list[Array]]:
    """The tensors in float64, with a row for each index of `axis`, in blocks that stay in cache."""
    rows = [as_channels(np.asarray(tensor), axis) for tensor in tensors]
    count, length = rows[0].shape
    width = min(_LONGEST_DOT, max(_SHORTEST_DOT, _BLOCK_VALUES // count))
    for start in range(0, length, width):
        yield [row[:, start : start + width].astype(np.float64, order="C") for row in rows]


def _dot(a: Array, b: Array) -> float:
    return float(np.vecdot(a, b).sum())


def _cosine(product: float, energy: float, other_energy: float) -> float:
    if not isfinite(product + energy + other_energy):
        return nan
    if energy == 0 or other_energy == 0:
        return float(energy == other_energy)
    return max(-1.0, min(1.0, product / (sqrt(energy) * sqrt(other_energy))))


@dataclass(frozen=True)
class Distance:
    """Sums over `samples` of each one's cosine, mean squared error and mean squared reference."""

    samples: int = 0
    cosines: float = 0.0
    noise: float = 0.0
    signal: float = 0.0

    def __add__(self, other: "Distance") -> "Distance":
        return Distance(
            self.samples + other.samples,
            self.cosines + other.cosines,
            self.noise + other.noise,
            self.signal + other.signal,
        )

    @property
    def cosine(self) -> float:
        return self.cosines / self.samples if self.samples else nan

    @property
    def mse(self) -> float:
        return self.noise / self.samples if self.samples else nan

    @property
    def sqnr_db(self) -> float:
        return decibels(self.signal, self.noise) if self.samples else nan


@np.errstate(all="ignore")
def distance(
    reference: Array, candidate: Array, channels: "Channels | None" = None, watch: _Watcher | None = None
) -> Distance:
    """One sample's distance, which `channels` and `watch` also take in. All-zero tensors have cosine 1."""
    axis = channels.axis if channels else None
    signal = noise = product = energy = 0.0
    for index, (wanted, found) in enumerate(_blocks(reference, candidate, axis=axis)):
        error = found - wanted
        signal += _dot(wanted, wanted)
        noise += _dot(error, error)
        product += _dot(wanted, found)
        energy += _dot(found, found)
        if channels:
            channels.add(wanted, found, error)
        if watch:
            watch(index, wanted, found, error)
    size = max(np.size(reference), 1)
    return Distance(1, _cosine(product, signal, energy), noise / size, signal / size)


def finite_or_none(value: float) -> float | None:
    """The value, or None for NaN and infinity, which JSON cannot hold."""
    return value if isfinite(value) else None


def is_score_vector(shape: tuple[int, ...]) -> bool:
    """Whether a shape has just one axis longer than 1, as one sample's class scores have."""
    return sum(size > 1 for size in shape) == 1 and 0 not in shape


def is_score_batch(shape: tuple[int, ...]) -> bool:
    """Whether a shape could hold class scores: one vector, or one for each row of a batch."""
    return is_score_vector(shape[1:] or shape) and shape[0] > 0


def score_rows(spec: TensorSpec) -> int:
    """How many vectors of class scores an output is taken to hold, where no task says: 1 or 0."""
    return int(spec.is_float and is_score_vector(spec.shape))


def in_top(scores: Array, classes: Array, count: int) -> Array:
    """Whether each row's class is among its best. Ties go to the lower index, as in argmax."""
    best = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :count]
    hits: Array = (best == classes[:, None]).any(axis=1) & np.isfinite(scores).all(axis=1)
    return hits


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Guess an output's channel axis from its shape.

    Axis 1 of NCHW, the last of NHWC images, and the shorter one of a list of boxes or tokens.
    """
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    if not long_axes or 0 in shape:
        return None
    if len(long_axes) == 1 or len(shape) == 2:
        return long_axes[-1]
    if len(shape) == 3:
        return min(long_axes, key=lambda axis: shape[axis])
    return len(shape) - 1 if shape[-1] <= 4 < min(shape[1:-1]) else 1


def as_channels(tensor: Array, axis: int | None) -> Array:
    """A row for each index of `axis`, or else just one."""
    if axis is None:
        return tensor.reshape(1, -1)
    return tensor.swapaxes(0, axis).reshape(tensor.shape[axis], -1)


class Channels:
    """The error and range of each channel."""

    def __init__(self, shape: tuple[int, ...], axis: int) -> None:
        self.axis, self.count = axis, shape[axis]
        self._class_scores = is_score_vector(shape) and self.count > _MANY_CLASSES
        self._values = 0
        self._signal, self._noise = np.zeros((2, self.count))
        # Row 0 is the reference's, and row 1 the candidate's.
        self._low, self._high = np.full((2, self.count), np.inf), np.full((2, self.count), -np.inf)

    def add(self, reference: Array, candidate: Array, error: Array) -> None:
        """Each has a row for each channel."""
        self._values += reference.shape[1]
        self._signal += np.vecdot(reference, reference)
        self._noise += np.vecdot(error, error)
        np.minimum(self._low, [reference.min(axis=1), candidate.min(axis=1)], out=self._low)
        np.maximum(self._high, [reference.max(axis=1), candidate.max(axis=1)], out=self._high)

    def sqnr_db(self, index: int) -> float:
        return decibels(float(self._signal[index]), float(self._noise[index]))

    def worst(self) -> int:
        """The channel with the lowest SQNR, among those that carry something if any does."""
        material = self._material()
        ratio = self._noise / np.maximum(self._signal, 1e-200)
        return int(np.argmax(np.where(material, ratio, -1) if material.any() else ratio))

    def weak(self) -> list[int]:
        """Channels that carry something in the reference, and mostly error here."""
        if self._values < _FEWEST_CHANNEL_VALUES:
            return []
        noisy = self._signal < self._noise * 10 ** (_DEAD_BELOW_DB / 10)
        return [int(index) for index in np.flatnonzero(self._material() & noisy)]

    def dead(self) -> list[int]:
        """Weak channels that never change."""
        return [index for index in self.weak() if self._low[1, index] == self._high[1, index]]

    @property
    def flat(self) -> bool:
        """The candidate is one value throughout, and the reference is far from that."""
        constant = self._low[1].min() == self._high[1].max()
        return bool(constant and self._high[0].max() - self._low[0].min() > _MATERIAL_SCORE)

    def _material(self) -> Array:
        least = _MATERIAL_SHARE * (self._high[0].max() - self._low[0].min())
        material: Array = self._high[0] - self._low[0] > (
            least if self._class_scores else min(least, _MATERIAL_SCORE)
        )
        return material


class _Spread:
    """How each element varies between samples, by Welford's method."""

    def __init__(self) -> None:
        self._means: dict[int, tuple[Array, Array]] = {}
        self.reference = self.candidate = self.product = 0.0

    def add(self, block: int, reference: Array, candidate: Array, samples: int, size: int) -> None:
        """Takes the arrays over. They are one block of the last of `samples`, each of `size` values."""
        if samples == 1:
            self._means[block] = reference, candidate
            return
        reference_mean, candidate_mean = self._means[block]
        reference -= reference_mean
        candidate -= candidate_mean
        weight = (1 - 1 / samples) / size
        self.reference += weight * _dot(reference, reference)
        self.candidate += weight * _dot(candidate, candidate)
        self.product += weight * _dot(reference, candidate)
        reference_mean += np.multiply(reference, 1 / samples, out=reference)
        candidate_mean += np.multiply(candidate, 1 / samples, out=candidate)


class OutputMeter:
    """Every metric for one output. `shape` is None where it depends on the data.

    `score_rows` is the number of score vectors in one sample, or 0 if the output is not scores.
    """

    def __init__(self, name: str, shape: tuple[int, ...] | None, score_rows: int = 0) -> None:
        self.name = name
        self.total = Distance()
        self.max_error = 0.0
        self.worst_sample: int | None = None
        self.worst_sample_mse = -1.0
        self.non_finite = 0
        self.reference_non_finite = 0
        #: Samples on which the two shapes differ, and which no metric covers.
        self.reshaped = 0
        self.rankings = self.top1_hits = self.top5_hits = 0
        axis = None if shape is None else channel_axis(shape)
        self.channels = None if shape is None or axis is None else Channels(shape, axis)
        self._spread = None if shape is None else _Spread()
        self._score_rows = score_rows

    @np.errstate(all="ignore")
    def add(self, reference: Array, candidate: Array) -> Distance:
        if reference.shape != candidate.shape:
            self.reshaped += 1
            return Distance()
        peaks = [self.max_error]

        def watch(block: int, wanted: Array, found: Array, error: Array) -> None:
            peaks.extend((error.max(), -error.min()))
            if self._spread:
                self._spread.add(block, wanted, found, self.total.samples + 1, reference.size)

        sample = distance(reference, candidate, self.channels, watch)
        self.max_error = float(np.max(peaks))
        if not isfinite(sample.noise):
            self.non_finite += int(np.count_nonzero(~np.isfinite(candidate)))
            self.reference_non_finite += int(np.count_nonzero(~np.isfinite(reference)))
        if self.finite and not sample.noise <= self.worst_sample_mse:
            self.worst_sample, self.worst_sample_mse = self.total.samples + self.reshaped, sample.noise
        self.total += sample
        if self._score_rows:
            self._add_rankings(
                reference.reshape(self._score_rows, -1), candidate.reshape(self._score_rows, -1)
            )
        return sample

    def _add_rankings(self, reference: Array, candidate: Array) -> None:
        best = reference.argmax(axis=1)
        self.rankings += len(best)
        self.top1_hits += int(in_top(candidate, best, 1).sum())
        self.top5_hits += int(in_top(candidate, best, 5).sum())

    @property
    def top1_agreement(self) -> float | None:
        """The share of score vectors whose best class is the reference's. None for other outputs."""
        return self.top1_hits / self.rankings if self.rankings else None

    @property
    def finite(self) -> bool:
        return isfinite(self.total.noise)

    @property
    def spread_ratio(self) -> float | None:
        """None unless the reference differs between samples."""
        spread = self._spread
        if spread is None or not self.finite or spread.reference <= _LEAST_SPREAD * self.total.signal:
            return None
        return sqrt(spread.candidate / spread.reference)

    @property
    def centred_cosine(self) -> float | None:
        if self._spread is None or self.spread_ratio is None:
            return None
        return _cosine(self._spread.product, self._spread.reference, self._spread.candidate)
