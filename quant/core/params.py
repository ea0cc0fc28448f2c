"""Integer formats, in ONNX's convention: x = (q - zero_point) * scale."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from npubench.models.graph import Array

Scheme = Literal["symmetric_restricted_range", "symmetric_full_range", "asymmetric"]

#: A tensor that reaches this far holds a mask such as -3e38, and no scale could keep its other values.
MASK_MAGNITUDE = 1e8
_UNSTATED = np.float32(np.nan)
_SMALLEST_SPAN = np.finfo(np.float32).eps


@dataclass(frozen=True)
class QuantScheme:
    """How a range maps to integers, and whether each channel has a scale of its own."""

    scheme: Scheme
    per_channel: bool = False

    @property
    def symmetric(self) -> bool:
        """Whether the zero point is 0."""
        return self.scheme != "asymmetric"

    @property
    def restricted(self) -> bool:
        """Whether the lowest signed integer is left out."""
        return self.scheme == "symmetric_restricted_range"

    def __str__(self) -> str:
        return f"per_{'channel' if self.per_channel else 'tensor'}_{self.scheme}"


def integer_limits(bits: int, signed: bool, restricted: bool = False) -> tuple[int, int]:
    """The least and the greatest q."""
    if not signed:
        return 0, (1 << bits) - 1
    largest = (1 << bits - 1) - 1
    return -largest - (not restricted), largest


def reciprocal_and_zero(
    low: ArrayLike, high: ArrayLike, method: QuantScheme, bits: int, signed: bool
) -> tuple[Array, Array]:
    """The float32 1 / scale and the negated zero point that cover a range, or each of an array of them."""
    low, high = np.asarray(low, np.float32), np.asarray(high, np.float32)
    qmin, qmax = integer_limits(bits, signed, method.restricted)
    steps = np.float32(qmax - qmin)
    span = np.maximum(abs(low), abs(high)) * np.float32(1 + signed) if method.symmetric else high - low
    reciprocal = steps / np.where(span < _SMALLEST_SPAN, steps, span)
    zero = np.zeros_like(reciprocal) if method.symmetric else np.rint(reciprocal * low) - qmin
    return reciprocal, np.clip(zero, *integer_limits(bits, signed=True, restricted=True)).astype(np.int64)


@dataclass(frozen=True)
class QuantParams:
    """How one tensor is stored. A `whole` tensor holds whole numbers as they are.

    Quantizing multiplies by `reciprocal`, which is 1 / `scale` unless it is given. Cix gives its own, since
    dividing twice in float32 can move the last bit, and with it the integers.
    """

    scale: np.float32
    zero_point: int
    bits: int
    signed: bool
    restricted: bool = False
    whole: bool = False
    reciprocal: np.float32 = _UNSTATED

    def __post_init__(self) -> None:
        if self.reciprocal is _UNSTATED:
            object.__setattr__(self, "reciprocal", np.float32(1) / np.float32(self.scale))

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
        exact = np.float32(reciprocal)
        return cls(np.float32(1) / exact, -zero, bits, signed, restricted, whole, exact)

    @classmethod
    def covering(cls, low: float, high: float, method: QuantScheme, bits: int, signed: bool) -> "QuantParams":
        """The format that covers a range."""
        reciprocal, zero = reciprocal_and_zero(low, high, method, bits, signed)
        return cls.from_reciprocal(
            np.float32(reciprocal), int(zero), bits, signed, signed and method.restricted
        )

    @classmethod
    def holding(cls, low: float, high: float) -> "QuantParams":
        """The narrowest format for whole numbers from `low` to `high`."""
        signed = bool(low < 0)
        fits = (bits for bits in (8, 16) if max(high, -low - 1) <= integer_limits(bits, signed)[1])
        return cls(np.float32(1), 0, next(fits, 32), signed, whole=True)

    @property
    def zero(self) -> int:
        """The negated zero point: q + zero is proportional to the real value. Cix's files state this one."""
        return -self.zero_point

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest q."""
        return integer_limits(self.bits, self.signed, self.restricted)

    @property
    def centred_limits(self) -> tuple[int, int]:
        """The limits of q + zero, the integer that arithmetic works on."""
        qmin, qmax = self.limits
        return qmin + self.zero, qmax + self.zero

    @property
    def magnitude(self) -> int:
        """The largest absolute value of q + zero."""
        return max(map(abs, self.centred_limits))

    @property
    def storage_bits(self) -> int:
        """The width of the type that holds q."""
        return next(bits for bits in (8, 16, 32) if self.bits <= bits)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that holds q."""
        return np.dtype(f"{'int' if self.signed else 'uint'}{self.storage_bits}")

    @property
    def levels(self) -> Array:
        """Every q that the bits can hold, in order, including the one that a restricted range leaves out."""
        qmin, qmax = integer_limits(self.bits, self.signed)
        return np.arange(qmin, qmax + 1)

    def quantize(self, values: ArrayLike) -> Array:
        """Real values as q."""
        with np.errstate(over="ignore"):
            scaled = np.atleast_1d(np.multiply(values, self.reciprocal, dtype=np.float32))
        scaled -= np.float32(self.zero)
        np.clip(np.rint(scaled, out=scaled), *self.limits, out=scaled)
        return scaled.astype(self.dtype).reshape(np.shape(values))

    def dequantize(self, stored: ArrayLike) -> Array:
        """q as real values."""
        values = np.asarray(np.add(stored, self.zero, dtype=np.float32))
        values *= self.scale
        return values
