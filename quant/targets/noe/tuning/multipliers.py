"""Exact multipliers: scales and ranges that Compass's 8-bit multiplier and shared shift hold exactly."""

from dataclasses import replace

import numpy as np

from npubench.models.graph import Array
from npubench.quant.core.plan import LayerPlan, QuantPlan
from npubench.quant.targets.noe.kernels import activations, arithmetic
from npubench.quant.targets.noe.plan import NoePlan, Planner
from npubench.quant.targets.noe.rescale import Rescale
from npubench.quant.targets.noe.step import NoeLayerPlan
from npubench.quant.targets.noe.weights import quantize_weights
from npubench.quant.tuning.candidate import Candidate
from npubench.quant.tuning.passes.weight_rounding import WeightRounding
from npubench.quant.tuning.ranges import Clip

_MULTIPLIER_BITS = 8
_SHARED_SHIFT_BITS = 15
# The vendor gives a scale of 1 to a channel whose weights are all below about 1e-7.
_SMALLEST_PEAK = 1e-6
# Well inside 32 bits, which a dead channel's bias would otherwise pass.
_LARGEST_BIAS = 1 << 28
# Concat copies its inputs unscaled when all scales are within 5 %. This widening takes it well clear of that.
_CLEAR_OF_COPYING = 1.06


class NoeWeightRounding(WeightRounding):
    """Weight rounding onto the multipliers that the Cix NPU holds exactly."""

    detail = "error compensation, bias correction, exact multipliers and dead channels"

    def snap_ranges(self, candidate: Candidate, plan: QuantPlan) -> tuple[QuantPlan, dict[str, Clip]]:
        """Nudge ranges, so that the layers without weights have exact multipliers too."""
        assert isinstance(plan, NoePlan)
        planner, steps, clips = Planner(plan.network, plan.settings, plan.ranges), [], dict(candidate.clips)
        for layer, rule in zip(plan.network.layers, plan.network.rules, strict=True):
            step, name = planner.step(layer, rule), layer.outputs[0]
            if name in clips and name not in candidate.precisions and (factor := _widening(step)) != 1:
                span = planner.ranges[name]
                planner.ranges[name] = replace(span, low=span.low * factor, high=span.high * factor)
                clips[name] = replace(clips[name], width=clips[name].width * factor)
                step = planner.step(layer, rule)
            steps.append(step)
        return replace(plan, steps=steps, formats=planner.formats, ranges=planner.ranges), clips

    def snap_scales(self, wanted: Array, biases: Array, ratio: float) -> Array:
        """The nearest multipliers of 8 bits that are whole multiples of 2^-15 of the layer's largest.

        A dead channel gets that smallest one, where it would otherwise break the shared shift for the others.
        """
        least = np.maximum(_SMALLEST_PEAK * ratio / 127, abs(biases) / _LARGEST_BIAS)
        fraction, exponent = np.frexp(np.maximum(wanted, least))
        multiplier = np.rint(np.ldexp(fraction, _MULTIPLIER_BITS))
        # At 255 the vendor's choice of shift turns on the last bit of a scale.
        multiplier[multiplier == 255] = 256
        factors = np.ldexp(multiplier, exponent - _MULTIPLIER_BITS)
        unit = np.ldexp(1.0, np.frexp(factors.max())[1] - _SHARED_SHIFT_BITS)
        exact: Array = np.ceil(factors / unit) * unit
        return exact

    def requantized(self, step: LayerPlan) -> LayerPlan:
        assert isinstance(step, NoeLayerPlan)
        groups = step.layer.attributes.get("group", 1)
        weights = quantize_weights(
            *step.layer.parameters, groups, step.formats[0], step.output, step.settings
        )
        return replace(step, weights=weights)


def _widening(step: NoeLayerPlan) -> float:
    scales, out = [float(stored.reciprocal) for stored in step.formats], float(step.output.reciprocal)
    if step.kernel is arithmetic.binary:
        alignment = arithmetic.align(step, *step.formats)
        unit = scales[0] * (scales[1] if step.layer.op == "Mul" else alignment.gains[0])
        # Operands with one scale take another path, which has no multiplier for a Sub.
        return (
            1
            if alignment.gains == (1, 1) and step.layer.op != "Mul"
            else _onto(out / unit, alignment.rescale)
        )
    if step.kernel in (activations.relu, activations.leaky_relu, activations.clip):
        return _onto(out / scales[0], Rescale.fit(out / scales[0], 8))
    if step.kernel is arithmetic.concat and all(stored.zero == step.output.zero for stored in step.formats):
        spread = max(*scales, out) / min(*scales, out)
        return out * _CLEAR_OF_COPYING / max(scales) if 1.001 < spread < _CLEAR_OF_COPYING else 1
    return 1


def _onto(ratio: float, rescale: Rescale) -> float:
    # At 255 the vendor's choice of shift turns on the last bit of a scale.
    factor = float(rescale.factor) * (254 / 255 if rescale.multiplier == 255 else 1)
    return ratio / factor if 0.98 * ratio < factor < 1.02 * ratio else 1
