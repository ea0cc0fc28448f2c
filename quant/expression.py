"""Arithmetic that writes ONNX nodes, so that a lowering rule reads like its formula."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from npubench.models.builder import GraphBuilder


@dataclass(frozen=True)
class Expr:
    """A tensor of the graph being built. Numbers that it meets take its type."""

    builder: GraphBuilder
    name: str
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, builder: GraphBuilder, values: ArrayLike) -> "Expr":
        array = np.asarray(values)
        return cls(builder, builder.constant(array), array.dtype)

    def named(self, name: str, dtype: DTypeLike | None = None) -> "Expr":
        return Expr(self.builder, name, self.dtype if dtype is None else np.dtype(dtype))

    def apply(self, op: str, *others: "Expr | ArrayLike", **attributes: Any) -> "Expr":
        operands = [
            other.name if isinstance(other, Expr) else np.asarray(other, self.dtype) for other in others
        ]
        return self.named(self.builder.add(op, self.name, *operands, **attributes))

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
        return self.apply("Floor")

    def clip(self, low: float, high: float) -> "Expr":
        return self.apply("Clip", low, high)

    def cast(self, dtype: DTypeLike) -> "Expr":
        return self if self.dtype == dtype else self.named(self.builder.cast(self.name, dtype), dtype)

    def reshape(self, shape: Sequence[int]) -> "Expr":
        return self.named(self.builder.reshape(self.name, shape))

    def transpose(self, order: Sequence[int]) -> "Expr":
        return self if list(order) == sorted(order) else self.apply("Transpose", perm=list(order))

    def reduce(self, op: str, axes: Sequence[int]) -> "Expr":
        return self.named(self.builder.reduce(op, self.name, axes))

    def take(self, indices: ArrayLike, axis: int) -> "Expr":
        return self.apply("Gather", Expr.of(self.builder, np.asarray(indices, np.int64)), axis=axis)

    def slice(self, starts: Sequence[int], ends: Sequence[int]) -> "Expr":
        bounds = (Expr.of(self.builder, np.array(bound, np.int64)) for bound in (starts, ends))
        return self.apply("Slice", *bounds)
