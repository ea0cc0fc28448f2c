"""Integer formats, in NOE's convention: q = clip(round(x * scale - zero)) and x = (q + zero) / scale."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from npubench.models.graph import Array

Scheme = Literal["symmetric_restricted_range", "symmetric_full_range", "asymmetric"]

#: A tensor that reaches this far holds a mask such as -3e38, and no scale could keep its other values.
MASK_MAGNITUDE = 1e8
_SMALLEST_SPAN = np.finfo(np.float32).eps


@dataclass(frozen=True)
class QuantScheme:
    scheme: Scheme
    per_channel: bool = False

    @property
    def symmetric(self) -> bool:
        return self.scheme != "asymmetric"

    @property
    def restricted(self) -> bool:
        return self.scheme == "symmetric_restricted_range"

    def __str__(self) -> str:
        return f"per_{'channel' if self.per_channel else 'tensor'}_{self.scheme}"


def integer_limits(bits: int, signed: bool, restricted: bool = False) -> tuple[int, int]:
    if not signed:
        return 0, (1 << bits) - 1
    largest = (1 << bits - 1) - 1
    return -largest - (not restricted), largest


def scale_and_zero(
    low: ArrayLike, high: ArrayLike, method: QuantScheme, bits: int, signed: bool
) -> tuple[Array, Array]:
    """The float32 scales and the zero points that cover one range or an array of them."""
    low, high = np.asarray(low, np.float32), np.asarray(high, np.float32)
    qmin, qmax = integer_limits(bits, signed, method.restricted)
    steps = np.float32(qmax - qmin)
    span = np.maximum(abs(low), abs(high)) * np.float32(1 + signed) if method.symmetric else high - low
    scale = steps / np.where(span < _SMALLEST_SPAN, steps, span)
    zero = np.zeros_like(scale) if method.symmetric else np.rint(scale * low) - qmin
    return scale, np.clip(zero, *integer_limits(bits, signed=True, restricted=True)).astype(np.int64)


@dataclass(frozen=True)
class QuantParams:
    """How one tensor is stored. A `whole` tensor holds whole numbers as they are."""

    scale: np.float32
    zero: int
    bits: int
    signed: bool
    restricted: bool = False
    whole: bool = False

    @classmethod
    def from_reciprocal(
        cls,
        reciprocal: float | np.float32,
        zero: int,
        bits: int,
        signed: bool,
        restricted: bool = False,
        whole: bool = False,
    ) -> "QuantParams":
        """The format with q = round(x * reciprocal - zero), as Cix states it."""
        return cls(np.float32(reciprocal), zero, bits, signed, restricted, whole)

    @property
    def reciprocal(self) -> np.float32:
        return self.scale

    @classmethod
    def covering(cls, low: float, high: float, method: QuantScheme, bits: int, signed: bool) -> "QuantParams":
        scale, zero = scale_and_zero(low, high, method, bits, signed)
        return cls(np.float32(scale), int(zero), bits, signed, signed and method.restricted)

    @classmethod
    def holding(cls, low: float, high: float) -> "QuantParams":
        """The narrowest format for whole numbers from `low` to `high`."""
        signed = bool(low < 0)
        fits = (bits for bits in (8, 16) if max(high, -low - 1) <= integer_limits(bits, signed)[1])
        return cls(np.float32(1), 0, next(fits, 32), signed, whole=True)

    @property
    def limits(self) -> tuple[int, int]:
        return integer_limits(self.bits, self.signed, self.restricted)

    @property
    def centred_limits(self) -> tuple[int, int]:
        """The limits of q + zero, the integer that arithmetic works on."""
        qmin, qmax = self.limits
        return qmin + self.zero, qmax + self.zero

    @property
    def magnitude(self) -> int:
        return max(map(abs, self.centred_limits))

    @property
    def storage_bits(self) -> int:
        return next(bits for bits in (8, 16, 32) if self.bits <= bits)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{'int' if self.signed else 'uint'}{self.storage_bits}")

    @property
    def levels(self) -> Array:
        """Every q that the bits can hold, in order, including the one that a restricted range leaves out."""
        qmin, qmax = integer_limits(self.bits, self.signed)
        return np.arange(qmin, qmax + 1)

    def quantize(self, values: ArrayLike) -> Array:
        with np.errstate(over="ignore"):
            scaled = np.atleast_1d(np.multiply(values, self.scale, dtype=np.float32))
        scaled -= np.float32(self.zero)
        np.clip(np.rint(scaled, out=scaled), *self.limits, out=scaled)
        return scaled.astype(self.dtype).reshape(np.shape(values))

    def dequantize(self, stored: ArrayLike) -> Array:
        values = np.asarray(np.add(stored, self.zero, dtype=np.float32))
        values *= np.float32(1) / self.scale
        return values
