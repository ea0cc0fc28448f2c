"""Quantizing a layer's weights and biases."""

from dataclasses import dataclass

import numpy as np

from npubench.models.graph import Array
from npubench.quant.calibration.statistics import summarise
from npubench.quant.core.params import QuantParams, integer_limits, reciprocal_and_zero
from npubench.quant.core.plan import QuantizedWeights
from npubench.quant.targets.noe.rescale import Rescale
from npubench.quant.targets.noe.settings import LayerSettings


@dataclass(frozen=True)
class WeightScales:
    """A layer's weight scales, in the vendor's convention, and its rescale.

    One entry for each output channel. Where the shared shift failed, `pooled` channels share each scale.
    """

    reciprocal: Array
    zero: Array
    rescale: Rescale
    pooled: int = 0


@dataclass(frozen=True)
class NoeWeights(QuantizedWeights):
    """Integer weights with the vendor's own scales and multipliers."""

    scales: WeightScales
    clipped_biases: int


def choose_scales(
    weight: Array,
    groups: int,
    source: np.float32,
    target: np.float32,
    settings: LayerSettings,
    transposed: bool = False,
) -> WeightScales:
    """Choose the weights' scales, pooling channels until one shift fits all.

    `source` and `target` are the reciprocals of the layer's input and output.
    """
    method, strategy = settings.quantize_method_for_weight, settings.calibration_strategy_for_weight
    channels = len(weight)
    several = method.per_channel or groups > 1
    rows = weight.reshape(channels if several else 1, -1)
    copies = groups if transposed else 1
    if copies > 1:
        # The vendor keeps a ConvTranspose's groups side by side, so their nth channels have one range.
        rows = rows.reshape(copies, channels // copies, -1).swapaxes(0, 1).reshape(channels // copies, -1)
    seen = summarise(rows, strategy.detail)
    low, high = (
        np.tile(end, copies) for end in strategy.ranges(seen, settings.weight_bits, method.symmetric)
    )
    runs = wanted = channels if method.per_channel else groups
    while True:
        length = -(-channels // runs)
        starts = np.arange(0, len(low), length)
        ends = np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)
        scale, zero = (
            np.repeat(part, length)[:channels]
            for part in reciprocal_and_zero(*ends, method, settings.weight_bits, True)
        )
        rescale = Rescale.fit(target / (source * scale), settings.fit_bits)
        if not (several and settings.unify_shifts_for_aiff):
            return WeightScales(scale, zero, rescale)
        rescale = rescale.with_shared_shift()
        if rescale.multiplier.all() or runs == 1:
            return WeightScales(scale, zero, rescale, length if runs < wanted else 0)
        runs //= 2


def quantize_weights(
    weight: Array,
    bias: Array,
    groups: int,
    source: QuantParams,
    target: QuantParams,
    settings: LayerSettings,
    transposed: bool = False,
) -> NoeWeights:
    """Quantize a layer's weights and biases as the vendor does."""
    scales = choose_scales(weight, groups, source.reciprocal, target.reciprocal, settings, transposed)
    limits = integer_limits(settings.weight_bits, True, settings.quantize_method_for_weight.restricted)
    rows = weight.reshape(len(weight), -1) * scales.reciprocal[:, None]
    if scales.zero.any():
        rows -= scales.zero[:, None].astype(np.float32)
    np.clip(np.rint(rows, out=rows), *limits, out=rows)
    narrow = settings.weight_bits <= 8 and not scales.zero.any()
    values: Array = rows.astype(np.int8 if narrow else np.int32)
    stored_sum = values.sum(axis=1, dtype=np.int64)
    values += scales.zero[:, None].astype(values.dtype)

    bias_limits = integer_limits(settings.bias_bits, True)
    wanted = np.rint(source.reciprocal * scales.reciprocal * bias)
    # The vendor folds the input's zero point into the bias in float32, leaving out the weights' zero points.
    folded = np.clip(wanted, *bias_limits) + (stored_sum * source.zero).astype(np.float32)
    kept = _keep_top_bits(np.clip(folded, *bias_limits).astype(np.int64), settings)
    unfolded = kept - (stored_sum + scales.zero * rows.shape[1]) * source.zero
    clipped = int(np.count_nonzero(abs(wanted) > bias_limits[1]))
    return NoeWeights(
        values.reshape(weight.shape),
        unfolded,
        1 / scales.reciprocal,
        -scales.zero,
        settings.weight_bits,
        scales,
        clipped,
    )


def _keep_top_bits(bias: Array, settings: LayerSettings) -> Array:
    smallest, largest = integer_limits(min(settings.bias_effective_bits, settings.bias_bits), True)
    excess = max(max(bias.max(), 1) / largest, min(bias.min(), -1) / smallest)
    dropped = max(0, int(np.ceil(np.log2(excess))))
    return bias >> dropped << dropped
