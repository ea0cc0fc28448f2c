"""Rounding to fp16, on arrays and as ONNX nodes."""

import numpy as np

from npubench.models.builder import GraphBuilder
from npubench.models.graph import Array

FP16_MAX = 65504.0
#: The smallest magnitude that rounds to infinity.
FP16_OVERFLOW = 65520.0


def to_fp16(values: Array, saturate: bool = True) -> Array:
    with np.errstate(over="ignore"):
        half = values.astype(np.float16)
    # Testing the bits is quicker than `isfinite` on float16.
    if saturate and ((half.view(np.uint16) & 0x7FFF) >= 0x7C00).any():
        return np.asarray(np.nan_to_num(half))
    return half


def count_overflows(values: Array) -> int:
    return int(np.count_nonzero(~(np.abs(values) < FP16_OVERFLOW)))


def emit_round(builder: GraphBuilder, x: str) -> str:
    return builder.cast(builder.cast(x, np.float16), np.float32)


def emit_clamp(builder: GraphBuilder, x: str, low: float = -FP16_MAX) -> str:
    return builder.add("Clip", x, np.float32(low), np.float32(FP16_MAX))


def emit_nan_to_zero(builder: GraphBuilder, x: str) -> str:
    return builder.add("Where", builder.add("IsNaN", x), np.float32(0), x)


def emit_overflow_count(builder: GraphBuilder, x: str, positive_only: bool = False) -> str:
    """How many values of `x` are NaN or too large for fp16."""
    fits = builder.add("Less", x if positive_only else builder.add("Abs", x), np.float32(FP16_OVERFLOW))
    return builder.add("ReduceSum", builder.cast(builder.add("Not", fits), np.int32), keepdims=0)
