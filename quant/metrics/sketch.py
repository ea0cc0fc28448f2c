"""Count sketches of a stream of tensors: a few numbers whose distance estimates that between two streams.

Results store them, so any change to what they compute needs a new version of result.json.
"""

from hashlib import shake_128
from math import sqrt
from string import ascii_letters

import numpy as np

from npubench.models.graph import Array
from npubench.quant.metrics.outputs import channel_axis

# Beside the loudest channel, one this faint is float32's rounding, or a class that is absent.
_FAINTEST_CHANNEL = 1e-5
_QUANTILES = np.linspace(0, 1, 33)
# Larger values are masks, which would hide all others.
_LARGEST = 1e30
# A detection has at most a box, a class and its place in the batch. More whole numbers are a mask.
_MOST_ID_COLUMNS = 7


class OutputSketch:
    """Fixed-size sketches of one output over all the samples.

    Three views of one output, since a large shared part or a loud channel can hide all else.

    `size` should be a prime, so that no row or channel of a tensor falls into a few buckets. `shape` is None
    where it follows the data. A fourth view then counts the classes, which are faint beside boxes in pixels.
    """

    def __init__(self, size: int, shape: tuple[int, ...] | None) -> None:
        self.values, self.variation, self.ids = np.zeros(size), np.zeros(size), False
        self._size, self.shape = size, shape
        # In a vector each element would be a channel, of which only the sign would be left.
        self._axis = channel_axis(shape) if shape and sum(it > 1 for it in shape) > 1 else None
        if shape and self._axis is not None and shape[self._axis] == 1:
            self._axis = None
        self.channels = None if self._axis is None else np.zeros(size)
        self.classes = np.zeros(size) if shape is None else None
        self._mean, self._samples = np.zeros(size), 0
        self._signs = np.zeros(0, np.int8)

    def add(self, tensor: Array) -> None:
        numbers = self._as_numbers(tensor)
        folded = self._fold(numbers)
        # Each sample gets its own signs, and starts in the bucket where the last one ended.
        signs, start = _signs(f"sample {self._samples}", self._size), self._samples * numbers.size
        self.values += np.roll(signs * folded, start)
        if self.classes is not None:
            kinds, counts = np.unique(_class_keys(tensor), return_counts=True)
            hashes = _mixed(kinds, np.uint64(self._samples))
            buckets = (hashes % np.uint64(self._size)).astype(np.intp)
            self.classes += np.bincount(buckets, _top_signs(hashes) * np.sqrt(counts), self._size)
        # Helmert's contrasts, whose energy is exactly that about the mean.
        self._samples += 1
        step = folded - self._mean
        self._mean += step / self._samples
        self.variation += np.roll(signs * step, start) * sqrt(1 - 1 / self._samples)
        if self.channels is not None and self._axis is not None:
            axes = ascii_letters[: numbers.ndim]
            norms = np.sqrt(
                np.einsum(f"{axes},{axes}->{axes[self._axis]}", numbers, numbers, dtype=np.float64)
            )
            if loudest := norms.max():
                sizes = np.maximum(norms, loudest * _FAINTEST_CHANNEL)
                sizes = sizes.reshape([-1 if axis == self._axis else 1 for axis in range(numbers.ndim)])
                levelled = np.divide(numbers, sizes, out=np.empty_like(numbers))
                self.channels += np.roll(signs * self._fold(levelled), start)

    def _as_numbers(self, tensor: Array) -> Array:
        # Bytes are pixels or quantized values.
        self.ids = self.shape is not None and tensor.dtype.kind in "iu" and tensor.itemsize > 1
        if self.ids:
            self.channels = None
            # Two ids share a sign half the time, so a lone id needs many signs.
            return _scattered(tensor.astype(np.uint64).repeat(self._size // max(tensor.size, 1) + 1))
        numbers = np.atleast_1d(np.asarray(tensor, np.result_type(tensor, np.float32)))
        if not -_LARGEST < numbers.min(initial=0) <= numbers.max(initial=0) < _LARGEST:
            numbers = np.where(np.abs(numbers) < _LARGEST, numbers, 0)
        if self.shape is not None:
            return numbers
        # A list of detections comes in any order and length.
        return np.quantile(numbers, _QUANTILES) * sqrt(numbers.size) if numbers.size else 0 * _QUANTILES

    def _fold(self, numbers: Array) -> Array:
        if len(self._signs) != numbers.size:
            self._signs = _signs("elements", numbers.size)
        signed = numbers.ravel() * self._signs
        rows, rest = divmod(len(signed), self._size)
        folded: Array = signed[: rows * self._size].reshape(rows, self._size).sum(0, np.float64)
        folded[:rest] += signed[rows * self._size :]
        return folded


def _signs(seed: str, count: int) -> Array:
    """From a hash, since NumPy's generators may change between versions."""
    bits = np.unpackbits(
        np.frombuffer(shake_128(seed.encode()).digest(count // 8 + 1), np.uint8), count=count
    )
    return bits.astype(np.int8) * 2 - 1


def _scattered(ids: Array) -> Array:
    """+1 or -1 by a hash of each id and its place, so that two ids are as far apart as any other two."""
    return _top_signs(_mixed(ids, np.arange(ids.size, dtype=np.uint64)))


def _class_keys(tensor: Array) -> Array:
    """For each row of a list, such as detections, a hash of its columns that hold only whole numbers."""
    rows = np.squeeze(tensor)
    # Narrower types hold masks, pixels and sound.
    if not rows.size or rows.itemsize < 4:
        return np.zeros(0, np.uint64)
    is_whole = (np.abs(rows) < 2**31) & (rows == np.round(rows))
    # A vector is a list of classes, or else a lone detection.
    width = 1 if rows.ndim < 2 and is_whole.all() else np.atleast_1d(rows).shape[-1]
    ids = rows.reshape(-1, width)[:, is_whole.reshape(-1, width).all(0)]
    if not 0 < ids.shape[1] <= _MOST_ID_COLUMNS:
        return np.zeros(0, np.uint64)
    keys = np.zeros(len(ids), np.uint64)
    for column in ids.astype(np.int64).astype(np.uint64).T:
        keys = _mixed(keys, column + np.uint64(1))
    return keys


def _mixed(ids: Array, salt: Array | np.uint64) -> Array:
    mixed: Array = ids * np.uint64(0x9E3779B97F4A7C15) + salt
    for _ in range(2):
        mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xD6E8FEB86659FD93)
    return mixed


def _top_signs(hashes: Array) -> Array:
    return (hashes >> np.uint64(63)).astype(np.int8) * 2 - 1
