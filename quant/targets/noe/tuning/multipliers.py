"""Nudging ranges so that the layers without weights have exact multipliers too."""

from dataclasses import replace

from npubench.quant.targets.noe.kernels import activations, arithmetic
from npubench.quant.targets.noe.plan import Planner, QuantPlan
from npubench.quant.targets.noe.rescale import Rescale
from npubench.quant.targets.noe.step import LayerPlan
from npubench.quant.tuning.candidate import Build
from npubench.quant.tuning.clipping import Clip

# Concat copies its inputs unscaled when all scales are within 5 %. This widening takes it well clear of that.
_CLEAR_OF_COPYING = 1.06


def without_gain_errors(built: Build) -> tuple[QuantPlan, dict[str, Clip]]:
    plan, clips = built.plan, dict(built.design.clips)
    planner, steps = Planner(plan.network, plan.settings, plan.ranges), []
    for layer, rule in zip(plan.network.layers, plan.network.rules, strict=True):
        step, name = planner.step(layer, rule), layer.outputs[0]
        if name in clips and name not in built.design.precisions and (factor := _widening(step)) != 1:
            span = planner.ranges[name]
            planner.ranges[name] = replace(span, low=span.low * factor, high=span.high * factor)
            clips[name] = replace(clips[name], width=clips[name].width * factor)
            step = planner.step(layer, rule)
        steps.append(step)
    return replace(plan, steps=steps, formats=planner.formats, ranges=planner.ranges), clips


def _widening(step: LayerPlan) -> float:
    scales, out = [float(stored.scale) for stored in step.formats], float(step.output.scale)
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
