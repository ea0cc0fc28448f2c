"""Arithmetic that writes ONNX nodes, so that a lowering rule reads like its formula."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from npubench.models.builder import GraphBuilder, Operand, element_type

_ELEMENTWISE = frozenset({"Add", "Clip", "Div", "Floor", "Max", "Min", "Mul", "Round", "Sub"})


@dataclass(frozen=True)
class Expr:
    """A tensor of the graph being built. Numbers that it meets take its type.

    It is `tensor` with its axes in `order`. The Transpose is written only once `name` is asked for, so most
    cancel before that. ONNX Runtime would cancel them in a time that grows with the square of the nodes.
    """

    builder: GraphBuilder
    tensor: str
    dtype: np.dtype[Any]
    order: tuple[int, ...] = ()

    @cached_property
    def name(self) -> str:
        """The tensor's name, with its axes in order."""
        return (
            self.builder.add("Transpose", self.tensor, perm=list(self.order)) if self.order else self.tensor
        )

    @classmethod
    def of(cls, builder: GraphBuilder, values: ArrayLike) -> "Expr":
        """A constant."""
        array = np.asarray(values)
        return cls(builder, builder.constant(array), array.dtype)

    def named(self, name: str, dtype: DTypeLike | None = None) -> "Expr":
        """Another tensor of the same graph."""
        return Expr(self.builder, name, self.dtype if dtype is None else np.dtype(dtype))

    def apply(self, op: str, *others: "Expr | ArrayLike", **attributes: Any) -> "Expr":
        """The result of an ONNX operator on this and `others`."""
        operands = [other if isinstance(other, Expr) else np.asarray(other, self.dtype) for other in others]
        if op in _ELEMENTWISE and all(
            other.order == self.order if isinstance(other, Expr) else not other.ndim for other in operands
        ):
            return self.each(op, *(x.tensor if isinstance(x, Expr) else x for x in operands), **attributes)
        names = (other.name if isinstance(other, Expr) else other for other in operands)
        result = self.builder.add(op, self.name, *names, **attributes)
        return self.named(result, np.int32 if op in ("ConvInteger", "MatMulInteger") else None)

    def each(self, op: str, *operands: Operand, dtype: DTypeLike | None = None, **attributes: Any) -> "Expr":
        """An operator that does not care for the order of the axes."""
        result = self.named(self.builder.add(op, self.tensor, *operands, **attributes), dtype)
        return replace(result, order=self.order) if self.order else result

    def stored_like(self, other: "Expr") -> "Expr":
        """The same values, ready to meet `other`, which has as many axes, without a Transpose of that."""
        if self.order or not other.order:
            return self
        return self.named(self.transpose(np.argsort(other.order).tolist()).name).transpose(other.order)

    def __add__(self, other: "Expr | ArrayLike") -> "Expr":
        return self.apply("Add", other) if isinstance(other, Expr) or np.any(other) else self

    def __sub__(self, other: "Expr | ArrayLike") -> "Expr":
        return self.apply("Sub", other) if isinstance(other, Expr) or np.any(other) else self

    def __mul__(self, other: "Expr | ArrayLike") -> "Expr":
        return self.apply("Mul", other)

    def __truediv__(self, other: "Expr | ArrayLike") -> "Expr":
        return self.apply("Div", other)

    def round(self) -> "Expr":
        """To the nearest whole number, halves going to the even one."""
        return self.apply("Round")

    def floor(self) -> "Expr":
        """Round down."""
        return self.apply("Floor")

    def clip(self, low: float, high: float) -> "Expr":
        """Hold within the limits."""
        return self.apply("Clip", low, high)

    def cast(self, dtype: DTypeLike) -> "Expr":
        """Convert to another type."""
        return self if self.dtype == dtype else self.each("Cast", dtype=dtype, to=element_type(dtype))

    def reshape(self, shape: Sequence[int]) -> "Expr":
        """Give another shape."""
        return self.named(self.builder.reshape(self.name, shape))

    def transpose(self, order: Sequence[int]) -> "Expr":
        """Permute the axes, without a node until one is needed."""
        if list(order) == sorted(order):
            return self
        whole = [self.order[axis] for axis in order] if self.order else list(order)
        return replace(self, order=() if whole == sorted(whole) else tuple(whole))

    def reduce(self, op: str, axes: Sequence[int]) -> "Expr":
        """Apply a Reduce operator."""
        return self.named(self.builder.reduce(op, self.name, axes))

    def take(self, indices: ArrayLike, axis: int) -> "Expr":
        """Gather along an axis."""
        return self.apply("Gather", Expr.of(self.builder, np.asarray(indices, np.int64)), axis=axis)

    def slice(self, starts: Sequence[int], ends: Sequence[int]) -> "Expr":
        """Slice the leading axes."""
        bounds = (Expr.of(self.builder, np.array(bound, np.int64)) for bound in (starts, ends))
        return self.apply("Slice", *bounds)
