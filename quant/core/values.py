"""Quantized tensors inside the lowered graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from npubench.models.builder import GraphBuilder
from npubench.models.graph import Array
from npubench.quant.core.expression import Expr
from npubench.quant.core.params import QuantParams

# GatherElements shares its work between threads row by row.
_LOOKUP_ROWS = 16
#: ONNX Runtime has no QuantizeLinear or DequantizeLinear for later opsets, except in its own domain.
NEWEST_QUANTIZING_OPSET = 27


def byte_offset(stored: QuantParams) -> int:
    """ONNX Runtime's integer kernels are exact on every CPU only for uint8, so signed values are moved up."""
    return 128 if stored.signed else 0


def byte_zero(stored: QuantParams) -> np.uint8 | None:
    """The byte that stands for real zero, or None if the format does not go in bytes."""
    zero = byte_offset(stored) - stored.zero
    return np.uint8(zero) if stored.bits == 8 and 0 <= zero <= 255 else None


def channels_last(rank: int) -> tuple[list[int], list[int]]:
    """The axis order that puts channels last, and the one that undoes it.

    ONNX Runtime runs QLinearConv that way, and cancels the transposes that meet between layers.
    """
    if rank < 3:
        return list(range(rank)), list(range(rank))
    return [0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]


@dataclass(frozen=True)
class Value:
    """The same integers in each form that a kernel may want. Forms that none uses are pruned.

    `centred` is q + zero in float32. `bytes` is q + `byte_offset` in uint8. A value that is a function of one
    other value's q has that `source` and the `table` of results, so that chains of them cost one lookup.
    """

    format: QuantParams
    shape: tuple[int, ...]
    centred: Expr
    bytes: Expr | None = None
    source: "Value | None" = None
    table: Array | None = None
    # Another value, and where each of this one's channels lies in it. Kernels that read that skip a copy.
    shuffled: "tuple[Value, Array] | None" = None

    @classmethod
    def from_bytes(cls, data: Expr, stored: QuantParams, shape: tuple[int, ...]) -> "Value":
        """The value whose `bytes` are `data`."""
        return cls(stored, shape, _unpack(data, 1, byte_zero(stored)), data)

    @classmethod
    def from_centred(cls, centred: Expr, stored: QuantParams, shape: tuple[int, ...]) -> "Value":
        """`centred` already holds whole numbers within the format's limits."""
        zero = byte_zero(stored)
        return cls(stored, shape, centred, None if zero is None else _pack(centred, zero))

    @classmethod
    def rounding(
        cls, scaled: Expr, stored: QuantParams, shape: tuple[int, ...], floor: bool = False
    ) -> "Value":
        """Round and saturate to give q + zero. With `floor`, nothing goes below real zero."""
        zero = byte_zero(stored)
        if zero is None:
            low, high = stored.centred_limits
            return cls(
                stored, shape, scaled.round().clip(max(low, 0) if floor else low, high).cast(np.float32)
            )
        narrow = scaled if scaled.dtype == np.float32 else scaled.round().cast(np.float32)
        return cls.saturating(_pack(narrow, zero), stored, shape, floor)

    @classmethod
    def saturating(
        cls, data: Expr, stored: QuantParams, shape: tuple[int, ...], floor: bool = False
    ) -> "Value":
        """Like `rounding`, for bytes that a kernel has already rounded and held to 0..255."""
        lowest = max(stored.limits[0], -stored.zero) if floor else stored.limits[0]
        lowest += byte_offset(stored)
        return cls.from_bytes(data.clip(lowest, 255) if lowest else data, stored, shape)

    @classmethod
    def quantizing(cls, real: Expr, stored: QuantParams, shape: tuple[int, ...]) -> "Value":
        """Quantize real values."""
        raw = (real * stored.reciprocal - stored.zero).round().clip(*stored.limits)
        return cls.from_centred(raw + stored.zero, stored, shape)

    @classmethod
    def constant(cls, builder: GraphBuilder, values: Array, stored: QuantParams) -> "Value":
        """Quantize a constant."""
        raw = stored.quantize(values)
        if byte_zero(stored) is None:
            value = cls(stored, raw.shape, Expr.of(builder, raw).cast(np.float32) + stored.zero)
        else:
            value = cls.from_bytes(
                Expr.of(builder, raw.view(np.uint8) ^ np.uint8(byte_offset(stored))), stored, raw.shape
            )
        return replace(value, table=raw.reshape(1).astype(np.int64)) if raw.size == 1 else value

    @property
    def is_scalar_constant(self) -> bool:
        """Whether this is one known number."""
        return self.table is not None and self.source is None

    @property
    def origin(self) -> "Value":
        """The value that `table` is indexed by."""
        return self.source or self

    @property
    def centred_table(self) -> Array:
        """q + zero for each level of `origin`."""
        return (self.format.levels if self.table is None else self.table) + self.format.zero

    def times(self, factor: float) -> Expr:
        """q + zero, multiplied by `factor`."""
        if self.bytes is None:
            return self.centred if factor == 1 else self.centred * factor
        return _unpack(self.bytes, factor, byte_zero(self.format))

    def real(self) -> Expr:
        """The real values."""
        return self.times(float(self.format.scale))

    def raw(self) -> Expr:
        """q in float32."""
        if self.bytes is None:
            return self.centred - self.format.zero
        return _unpack(self.bytes, 1, np.uint8(byte_offset(self.format)))

    def stored(self) -> Expr:
        """q in the format's own type."""
        if self.bytes is not None and not self.format.signed:
            return self.bytes
        return self.raw().cast(self.format.dtype)

    def rearranged(self, move: Callable[[Expr], Expr], shape: tuple[int, ...]) -> "Value":
        """The value after `move`, which only picks and reorders elements."""
        if self.bytes is None:
            return Value(self.format, shape, move(self.centred))
        return Value.from_bytes(move(self.bytes), self.format, shape)

    def by_pixel(self, move: Callable[[Expr], Expr], shape: tuple[int, ...]) -> "Value":
        """Like `rearranged`, for a `move` that takes and gives its channels last."""
        order, undo = channels_last(len(shape))
        return self.rearranged(lambda data: move(data.transpose(order)).transpose(undo), shape)

    def channels(self, picked: Array) -> "Value":
        """Some channels, in the order given."""
        whole, picked = (self.shuffled[0], self.shuffled[1][picked]) if self.shuffled else (self, picked)
        builder, order = self.centred.builder, channels_last(len(self.shape))[0]
        shape = (self.shape[0], len(picked), *self.shape[2:])
        every_pixel = Expr.of(builder, np.array(shape, np.int64)[order])
        indices = Expr.of(builder, picked.astype(np.int32)).apply("Expand", every_pixel)
        value = whole.by_pixel(lambda data: data.apply("GatherElements", indices, axis=-1), shape)
        return replace(value, shuffled=(whole, picked))

    def mapped(self, table: Array, stored: QuantParams) -> "Value":
        """`table` gives the new q for each of this format's levels."""
        composed = table if self.table is None else table[self.table - self.format.levels[0]]
        return self.origin.looked_up(composed, stored) if self.source else self.looked_up(table, stored)

    def looked_up(self, table: Array, stored: QuantParams) -> "Value":
        """The result of one lookup of q in `table`."""
        table = table.astype(np.int64)
        if self.shuffled:
            whole, picked = self.shuffled
            return replace(whole.looked_up(table, stored).channels(picked), source=self, table=table)
        index = self.raw() - self.format.levels[0] if self.bytes is None else self.bytes
        wide = byte_zero(stored) is None
        entries = table + (stored.zero if wide else byte_offset(stored))
        entries = entries.astype(np.float32 if wide else np.uint8)
        # Tensors of rank 3 are mostly tokens, which no convolution has transposed.
        order, undo = (list(range(3)),) * 2 if len(self.shape) == 3 else channels_last(len(self.shape))
        found = look_up(index.transpose(order), entries, [self.shape[axis] for axis in order]).transpose(undo)
        value = Value(stored, self.shape, found) if wide else Value.from_bytes(found, stored, self.shape)
        return replace(value, source=self, table=table)


def look_up(index: Expr, table: Array, shape: Sequence[int]) -> Expr:
    """`table[index]`. GatherElements does this eight times as fast as Gather."""
    most = _LOOKUP_ROWS if len(table) <= 256 else 1
    rows = next(count for count in range(most, 0, -1) if prod(shape) % count == 0)
    flat = index.reshape([rows, -1]).cast(np.int32)
    return (
        Expr.of(index.builder, np.tile(table, (rows, 1))).apply("GatherElements", flat, axis=1).reshape(shape)
    )


def _unpack(data: Expr, factor: float, zero: np.uint8 | None) -> Expr:
    assert zero is not None
    return data.each("DequantizeLinear", np.float32(factor), zero, dtype=np.float32, domain=_domain(data))


def _pack(scaled: Expr, zero: np.uint8) -> Expr:
    return scaled.each("QuantizeLinear", np.float32(1), zero, dtype=np.uint8, domain=_domain(scaled))


def _domain(data: Expr) -> str:
    return "com.microsoft" if data.builder.graph.opset > NEWEST_QUANTIZING_OPSET else ""
