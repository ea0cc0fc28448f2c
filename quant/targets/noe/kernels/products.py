"""Matrix products and per-channel scaling."""

import numpy as np

from npubench.models.graph import Array
from npubench.quant.core.expression import Expr
from npubench.quant.core.sums import accumulator_limits, wide_enough
from npubench.quant.core.values import Value, byte_zero
from npubench.quant.targets.noe.kernels.activations import activate
from npubench.quant.targets.noe.rescale import Rescale
from npubench.quant.targets.noe.step import NoeLayerPlan

# The longest sum of products of two bytes that int32 holds.
_LONGEST_INT32_SUM = (1 << 31) // 255**2


def fully_connected(step: NoeLayerPlan, x: Value) -> Value:
    """A product with constant weights."""
    assert step.weights
    weight, bias, builder = step.weights.values, step.weights.bias, x.centred.builder
    zero = byte_zero(x.format)
    if x.bytes and zero is not None and weight.dtype == np.int8 and weight.shape[1] <= _LONGEST_INT32_SUM:
        total = x.bytes.apply("MatMulInteger", weight.T.view(np.uint8) ^ 128, zero, 128)
    else:
        total = x.centred.cast(np.float64).apply("MatMul", Expr.of(builder, weight.T).cast(np.float64))
    lowest, highest = accumulator_limits(x, weight, bias)
    bound = float(max(-lowest.min(), highest.max(), abs(bias).max(), (highest - lowest).max()))
    return activate(step, total.cast(wide_enough(bound)) + bias, bound, step.weights.scales.rescale)


def matmul(step: NoeLayerPlan, a: Value, b: Value) -> Value:
    """A product of two tensors."""
    bound = a.shape[-1] * a.format.magnitude * b.format.magnitude
    total = a.centred.cast(wide_enough(bound)).apply("MatMul", b.centred.cast(wide_enough(bound)))
    target = step.output.reciprocal * step.layer.attributes.get("factor", np.float32(1))
    rescale = Rescale.fit(target / (a.format.reciprocal * b.format.reciprocal), step.settings.fit_bits)
    return activate(step, total, bound, rescale)


def batch_norm(step: NoeLayerPlan, x: Value) -> Value:
    """A gain and an offset for each channel."""
    return scale_and_shift(step, x.centred, x.format.magnitude)


def scale_and_shift(step: NoeLayerPlan, x: Expr, magnitude: int) -> Value:
    """x * weight + bias along the layer's channel axis, requantized."""
    assert step.weights
    along_axis = (-1, *[1] * (len(step.shape) - 1 - step.layer.axis))

    def per_channel(part: Array) -> Array:
        return part[:1].reshape(()) if np.ptp(part) == 0 else part.reshape(along_axis)

    weight, bias = per_channel(step.weights.values.astype(np.int64)), per_channel(step.weights.bias)
    bound = float(np.max(abs(weight) * magnitude + abs(bias)))
    total = x.cast(wide_enough(bound)) * weight + bias
    return activate(step, total, bound, step.weights.scales.rescale.rearranged(per_channel))
