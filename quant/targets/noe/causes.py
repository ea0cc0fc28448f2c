"""Why a layer loses accuracy on the Cix NPU, and what to do about it."""

import re

import numpy as np

from npubench.models.graph import Array
from npubench.quant.analysis.fused_layers import FusedLayer
from npubench.quant.analysis.half import explain_half
from npubench.quant.analysis.target import Diagnosis, LayerEvidence
from npubench.quant.targets.noe.findings import plan_findings
from npubench.quant.targets.noe.kernels import normalisation, softmax
from npubench.quant.targets.noe.plan import QuantPlan
from npubench.quant.targets.noe.step import LayerPlan

# Each is well above what a healthy layer shows: channels within 4x of each other, and a peak 10 to 20 times
# the typical value.
_UNLIKE_CHANNELS = 8
_OUTLYING_PEAK = 48
# An 8-bit multiplier is within 0.4 %.
_COARSE_MULTIPLIER = 0.02


def explain(plan: QuantPlan, site: FusedLayer, step: LayerPlan | None, evidence: LayerEvidence) -> Diagnosis:
    """`step` is None for an input."""
    if not evidence.storage.step:
        return explain_half(evidence, f"set {_for(site, 'trigger_float_op', 'disable', 'float32_preferred')}")
    if step and (cause := _of_operator(plan, site, step, evidence)):
        return cause
    if step and not evidence.from_storage:
        return _of_arithmetic(plan, site, step)
    return _of_storage(site, evidence)


def _for(site: FusedLayer, key: str, default: str, value: str) -> str:
    """A cfg line for this layer alone. A selector is a regular expression that cannot hold <, > or a
    colon."""
    pattern = re.sub(r"\\?[<>:&#;]", ".", re.escape(site.name))
    return f"{key} = {default} & <{{{pattern}}}:{value}>"


def _wider(site: FusedLayer) -> str:
    return _for(site, "activation_bits", "8", "16")


def _flagged(plan: QuantPlan, site: FusedLayer, code: str) -> bool:
    return any(found.code == code and site.name in found.layers for found in plan_findings(plan))


def _of_operator(
    plan: QuantPlan, site: FusedLayer, step: LayerPlan, evidence: LayerEvidence
) -> Diagnosis | None:
    in_float = _for(site, "trigger_float_op", "disable", "float16_preferred")
    if step.kernel is softmax.inner_softmax:
        return Diagnosis(
            "inner-softmax",
            "Inside a network, the NPU computes Softmax in powers of two, so its rows do not sum to 1.",
            f"Keep it in float: {in_float}",
        )
    if step.kernel is normalisation.normalise and not evidence.from_storage:
        size = normalisation.group_size(step.layer, step.graph)
        levels = float(normalisation.hidden_format(size, step.settings).scale)
        return Diagnosis(
            "coarse-norm",
            f"The NPU's {step.layer.op} passes through a hidden integer tensor that is sized for the "
            f"worst of {size:,} values, which leaves {levels:.2g} levels for each standard deviation.",
            f"Keep it in float: {in_float}",
        )
    if _flagged(plan, site, "unlike-ranges"):
        spans = {name: plan.ranges[name].high - plan.ranges[name].low for name in step.operands}
        narrow = min((name for name in spans if spans[name]), key=spans.__getitem__)
        return Diagnosis(
            "unlike-ranges",
            f"It joins tensors of very different range under one scale: {narrow} spans {spans[narrow]:.3g} "
            f"beside {max(spans.values()):.3g}, and is left "
            f"{spans[narrow] / evidence.storage.step:.1f} steps.",
            "Make them separate outputs, scale them alike before the Concat, or keep it in float: "
            f"{in_float}",
        )
    if _flagged(plan, site, "unscaled-difference"):
        return Diagnosis(
            "unscaled-difference",
            "Its inputs share one scale, so the vendor's optimizer skips the rescale that its output needs.",
            f"Keep it in float: {in_float}",
        )
    return None


def _of_arithmetic(plan: QuantPlan, site: FusedLayer, step: LayerPlan) -> Diagnosis:
    if step.weights is None:
        return Diagnosis(
            "arithmetic",
            "The NPU's integer form of this operator loses more than the rounding of its output does.",
            f"Give it 16 bits: {_wider(site)}",
        )
    if step.weights.clipped_biases:
        return Diagnosis(
            "clipped-bias",
            f"{step.weights.clipped_biases} of its biases do not fit {step.settings.bias_bits} bits, because "
            "the weights beside them are tiny.",
            f"Widen them: {_for(site, 'bias_bits', str(plan.settings.base.bias_bits), '48')}",
        )
    if pooled := step.weights.scales.pooled:
        return Diagnosis(
            "per-2-channel",
            f"A nearly dead channel does not fit the layer's one shift, so every {pooled} neighbouring "
            "channels share a weight scale, and the smaller ones lose their digits.",
            "Run bench tune, which repairs dead channels; or remove them from the model.",
        )
    scales = step.weights.scales
    exact = step.output.scale / (step.formats[0].scale * scales.scale)
    if (miss := float(np.median(np.abs(scales.rescale.factor / exact - 1)))) > _COARSE_MULTIPLIER:
        return Diagnosis(
            "shared-shift",
            "Its channels share one shift, which a dead or huge channel has set, so the others' "
            f"multipliers are typically {miss:.0%} off.",
            "Run bench tune, which repairs dead channels; or remove them from the model.",
        )
    weight = step.layer.parameters[0]
    rows = np.abs(weight.reshape(len(weight), -1))
    per_channel = step.settings.quantize_method_for_weight.per_channel
    if not per_channel and (ratio := _imbalance(np.sort(rows.max(axis=1)))) >= _UNLIKE_CHANNELS:
        return Diagnosis(
            "channel-ranges",
            f"Its output channels' weights differ {ratio:,.0f}x in range, and share one scale.",
            "Set quantize_method_for_weight = per_channel_symmetric_restricted_range",
        )
    wider = _for(site, "weight_bits", str(plan.settings.base.weight_bits), "16")
    if weight.ndim > 1:
        columns = np.abs(weight).reshape(*weight.shape[:2], -1).max(axis=(0, 2))
        if (ratio := _imbalance(np.sort(columns))) >= _UNLIKE_CHANNELS:
            return Diagnosis(
                "channel-ranges",
                f"Its weights differ {ratio:,.0f}x in range between input channels, which share each scale.",
                f"Run bench tune, which equalizes channels; or set {wider}",
            )
    if (ratio := float(rows.max() / np.median(rows[rows > 0])) if rows.any() else 0) >= _OUTLYING_PEAK:
        return Diagnosis(
            "weight-outliers",
            f"Its largest weight is {ratio:,.0f}x the typical one, which leaves the others few levels.",
            f"Run bench tune, which compensates for weight rounding; or set {wider}",
        )
    return Diagnosis(
        "weight-rounding",
        "The rounding of its weights and multipliers costs more than that of its output.",
        f"Run bench tune, which compensates for both; or set {wider}",
    )


def _of_storage(site: FusedLayer, evidence: LayerEvidence) -> Diagnosis:
    storage, levels = evidence.storage, evidence.levels
    imbalance = _imbalance(levels)
    outlying = evidence.peak / float(levels[-1]) if len(levels) else 0
    clips = evidence.from_clipping
    if not clips and imbalance / _UNLIKE_CHANNELS >= max(1, outlying / _OUTLYING_PEAK):
        return Diagnosis(
            "channel-ranges",
            f"Its channels differ {imbalance:,.0f}x in range and share one scale, so the typical value of a "
            f"small one is {levels[-1] / imbalance / storage.step:.2g} steps.",
            f"Run bench tune, which equalizes channels; or give it 16 bits: {_wider(site)}",
        )
    if outlying >= _OUTLYING_PEAK and not clips:
        typical = float(np.median(levels))
        return Diagnosis(
            "outliers",
            f"A few values reach {evidence.peak:.3g} where the typical one is {typical:.3g}, which is "
            f"{typical / storage.step:.2g} steps.",
            f"If they matter, give it 16 bits: {_wider(site)}. If not, clip them: "
            + _for(site, "calibration_strategy_for_activation", "mean", "kld"),
        )
    if clips:
        rare = outlying >= _OUTLYING_PEAK
        which = "Outliers" if rare else f"{100 * evidence.clipping_rate:.2g}% of its values"
        return Diagnosis(
            "outliers" if rare else "clipping",
            f"{which} lie outside its calibrated range of {storage.low:.3g} to {storage.high:.3g}; they "
            f"reach {evidence.peak:.3g}, and the outputs depend on them.",
            "Calibrate on data like the evaluation data, or widen its range: "
            + _for(site, "calibration_strategy_for_activation", "mean", "extrema"),
        )
    return Diagnosis(
        "rounding",
        f"The outputs are sensitive to its step of {storage.step:.3g}. Its channels differ {imbalance:.1f}x "
        f"in range, and its peak is {outlying:.0f}x the widest one's typical value.",
        f"Give it 16 bits: {_wider(site)}",
    )


def _imbalance(sizes: Array) -> float:
    """The largest of the sorted sizes over their lower quartile, so that a few dead channels do not count."""
    live = sizes[sizes > 0]
    return float(live[-1] / live[len(live) // 4]) if len(live) else 1.0
