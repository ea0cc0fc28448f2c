"""Proving how large a result can be, and that it is no NaN, so that idle checks can be left out."""

from collections.abc import Sequence
from math import inf

import numpy as np

from npubench.models.graph import Node, Tensors
from npubench.quant.core.float16 import FP16_MAX
from npubench.quant.targets.ascend.operators import AVERAGING, NAN_FREE, SQUASHING, selects

# Room for the error of long fp32 sums, and for the rounding of weights.
_SUM_MARGIN = 1.05
# A sum of products rarely stays in range above this, so reading its weights would be wasted time.
_WORTH_SUMMING = 1024
_SMALLEST_NORMAL_FP16 = 2.0**-14


def is_nan_free(node: Node, constants: Tensors) -> bool:
    """Whether a node's result cannot be NaN, given finite operands."""
    return node.op in NAN_FREE or _least_divisor(node, constants) > 0


def _least_divisor(node: Node, constants: Tensors) -> float:
    """0 unless the node divides by constants that fp16 holds to its full precision."""
    if node.op != "Div" or node.inputs[1] not in constants:
        return 0.0
    sizes = np.abs(constants[node.inputs[1]].astype(np.float64))
    least = float(sizes.min(initial=FP16_MAX))
    return least if least >= _SMALLEST_NORMAL_FP16 and sizes.max(initial=1) <= FP16_MAX else 0.0


def magnitude(node: Node, operands: Sequence[float], constants: Tensors) -> float:
    """A bound on the result's absolute value, from those of the operands: infinity where none is known."""
    if node.op in SQUASHING:
        return 1.0
    if node.op == "Clip" and node.input(1) in constants and node.input(2) in constants:
        return max(operands[1:])
    if selects(node) or node.op == "HardSwish":
        return max(operands)
    if inf in operands:
        return inf
    if node.op in ("Add", "Sub", "Sum"):
        return sum(operands)
    if node.op == "Mul":
        return operands[0] * operands[1]
    if divisor := _least_divisor(node, constants):
        return operands[0] / divisor * _SUM_MARGIN
    if node.op in AVERAGING:
        return operands[0] * _SUM_MARGIN
    if node.op == "Resize" and node.attributes.get("mode") == "linear":
        interpolates = not node.attributes.get("antialias") and not node.attributes.get("extrapolation_value")
        return operands[0] * (1 + 1e-5) if interpolates else inf
    if node.op == "Conv" and node.inputs[1] in constants and operands[0] <= _WORTH_SUMMING:
        weight = constants[node.inputs[1]]
        gain = float(np.abs(weight).reshape(len(weight), -1).sum(axis=1).max())
        return (operands[0] * gain + sum(operands[2:])) * _SUM_MARGIN
    return inf
