"""The integer multiplier and shift that stand for a ratio of scales."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from npubench.models.graph import Array

LARGEST_MULTIPLIER = 32767
_MOST_MULTIPLIER_BITS = 15
_LARGEST_SHIFT = 31


@dataclass(frozen=True)
class Rescale:
    """Multiplies by multiplier / 2^shift. Both are int64, one for a tensor or one for each channel."""

    multiplier: Array
    shift: Array

    @classmethod
    def fit(cls, ratio: ArrayLike, bits: int) -> "Rescale":
        """The nearest multiplier of `bits` bits. Each step rounds to float32, as the vendor's does."""
        ratio = np.asarray(ratio, np.float32)
        with np.errstate(divide="ignore", over="ignore"):
            room = np.float32((1 << min(bits, _MOST_MULTIPLIER_BITS)) - 1) / ratio
        exponent = np.floor(np.log2(room, dtype=np.float64).astype(np.float32))
        shift = np.minimum(exponent, _LARGEST_SHIFT).astype(np.int64)
        multiplier = np.floor(np.ldexp(ratio, shift) + np.float32(0.5)).astype(np.int64)
        if np.all(multiplier == np.exp2(shift)):
            return cls(np.ones_like(multiplier), np.zeros_like(shift))
        return cls(multiplier, shift)

    @property
    def factor(self) -> Array:
        """Exact in float32 as well as in float64."""
        factor: Array = np.ldexp(self.multiplier.astype(np.float64), -self.shift)
        return factor

    def with_shared_shift(self) -> "Rescale":
        """One shift for all channels. A channel far smaller than the largest loses its multiplier's low
        bits."""
        shift = max(0, int(self.shift.max()))
        multiplier = np.ldexp(self.multiplier.astype(np.float64), shift - self.shift)
        excess = max(0, int(np.ceil(np.log2(max(multiplier.max(), 1) / LARGEST_MULTIPLIER))))
        return Rescale(
            np.floor(np.ldexp(multiplier, -excess)).astype(np.int64), np.full_like(self.shift, shift - excess)
        )


UNSCALED = Rescale(np.array(1), np.array(0))
