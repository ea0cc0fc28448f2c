"""Where a plan will cost accuracy on the vendor's toolchain, and where its simulation is not exact."""

from collections.abc import Callable, Iterator
from math import floor

import numpy as np

from npubench.findings import Finding, Severity, name_some
from npubench.quant.core.plan import quantized_share
from npubench.quant.core.window import SlidingWindow
from npubench.quant.targets.noe.kernels.arithmetic import align, are_aligned
from npubench.quant.targets.noe.kernels.normalisation import normalise
from npubench.quant.targets.noe.kernels.resize import resize
from npubench.quant.targets.noe.plan import NoePlan
from npubench.quant.targets.noe.step import NoeLayerPlan

# A Concat input this much narrower than the output keeps about 16 levels.
_UNLIKE_RANGES = 16
_LOPSIDED_ERROR = 0.02
# Nobody widens a range this many times on purpose.
_SMALLEST_PERCENTILE = 50


def is_approximate(step: NoeLayerPlan) -> bool:
    """Whether an integer layer takes the float fallback."""
    return step.kernel is None and not step.float_type


def _is_float(step: NoeLayerPlan) -> bool:
    """Whether a layer was left in float.

    Layers that only handle indices and shapes were never candidates.
    """
    tensors = (*step.layer.reads, *filter(None, step.layer.outputs))
    return bool(step.float_type) and any(step.graph.specs[name].is_float for name in tensors)


def _has_unlike_ranges(step: NoeLayerPlan, plan: NoePlan) -> bool:
    """Whether a Concat joins a tensor with one of far wider range."""
    if step.layer.op != "Concat" or step.float_type or step.output.bits > 8:
        return False
    spans = [plan.ranges[name].high - plan.ranges[name].low for name in step.operands]
    return any(0 < span * _UNLIKE_RANGES < max(spans) for span in spans)


def plan_findings(plan: NoePlan) -> Iterator[Finding]:
    """The findings about a plan."""
    steps = plan.steps

    def about(
        code: str, applies: Callable[[NoeLayerPlan], object], message: str, severity: Severity = "warning"
    ) -> Iterator[Finding]:
        if names := [step.layer.name for step in steps if applies(step)]:
            yield Finding(code, message.replace("{}", name_some(names)), severity, tuple(names))

    splits = {
        name: step.layer.name for step in steps if step.layer.op == "Split" for name in step.layer.outputs
    }
    yield from about(
        "per-2-channel",
        lambda step: step.weights and step.weights.scales.pooled,
        "Neighbouring channels share a weight scale in {}, because a nearly dead channel does not fit the "
        "layer's one shift. This costs accuracy; remove or rescale such channels.",
    )
    yield from about(
        "clipped-bias",
        lambda step: step.weights and step.weights.clipped_biases,
        "Biases do not fit bias_bits in {}, whose weights are tiny beside them. Raise bias_bits.",
    )
    yield from about(
        "unlike-ranges",
        lambda step: _has_unlike_ranges(step, plan),
        "Tensors of very different range share one scale in {}, so the small one keeps few levels. Make them "
        "separate outputs, or keep the layer in float with trigger_float_op.",
    )
    yield from about(
        "lopsided-scales",
        _is_lopsided,
        "The inputs of {} have scales too far apart for 15-bit gains, as a 16-bit z and the whole "
        "number in 1 - z do, so the NPU weighs one of them wrongly. Keep that input at 8 bits, or the "
        "layer in float.",
    )
    yield from about(
        "unscaled-difference",
        _skips_rescale,
        "The inputs of {} share one scale, so the vendor's optimizer leaves the result at that scale while "
        "labelling it with another. Its values are wrong by that ratio, here as there.",
    )
    yield from about(
        "asymmetric-weights",
        _drops_zero_points,
        "The weights and the input of {} both have zero points, and the vendor's optimizer leaves their "
        "product out of the bias. Outputs are offset, here as there. Use symmetric weights.",
    )
    yield from about(
        "edge-average",
        _overhangs,
        "With ceil_mode, the last windows of {} reach past the padding. The vendor still divides by the "
        "whole kernel, unlike PyTorch, so those averages are too small. Set count_include_pad to 0.",
    )
    yield from about(
        "fractional-scale",
        _ignores_scales,
        "The scales of {} do not give whole sizes. The vendor resizes by the ratio of the sizes, so it "
        "samples other positions than ONNX does, here as there. Train and export it with sizes.",
    )
    yield from about(
        "percentile-factor",
        _mistakes_percentile,
        "The vendor's <R>percentile is not a percentile: it multiplies the range by R, which leaves {} few "
        "levels. Use an R below 1, as in 0.999percentile.",
    )
    yield from about(
        "split-product",
        lambda step: step.layer.op == "Mul" and len({splits.get(x, x) for x in step.operands}) == 1,
        "The two inputs of {} come from one Split. Compass's open-source parser squares the first instead of "
        "multiplying them; this run multiplies. Two Slice nodes avoid the fault.",
    )
    yield from about(
        "odd-width",
        lambda step: step.settings.cast_dtypes_for_lib and 8 < step.settings.activation_bits < 16,
        "The NPU's library lists only 8- and 16-bit activations, so cast_dtypes_for_lib may narrow {} "
        "to 8 bits. This run keeps the width that was set.",
    )
    yield from about(
        "float-mask",
        lambda step: (
            step.float_type and not (step.settings.trigger_float_op or plan.masks.isdisjoint(step.operands))
        ),
        "{} read a mask of huge or infinite values, which no scale can hold, and stay in float. Give "
        "cixbuild trigger_float_op for them.",
    )
    yield from about(
        "float-layers",
        _is_float,
        f"Left in float: {{}}. {floor(quantized_share(plan) * 1000) / 1000:.1%} of the compute is quantized.",
        "note",
    )
    yield from about(
        "approximate-layers",
        is_approximate,
        "The vendor's arithmetic is not simulated for {}: they are computed exactly, then rounded, so "
        "the NPU's integers may differ there.",
        "note",
    )
    yield from _unmatched(plan)


def _is_lopsided(step: NoeLayerPlan) -> bool:
    if step.layer.op not in ("Add", "Sub", "Max", "Min") or not step.on_integers:
        return False
    fine, coarse = sorted((float(stored.reciprocal) for stored in step.formats), reverse=True)
    gains = align(step, *step.formats).gains
    return abs(min(gains) / max(gains) * fine / coarse - 1) > _LOPSIDED_ERROR


def _skips_rescale(step: NoeLayerPlan) -> bool:
    if step.layer.op not in ("Sub", "Max", "Min") or not step.on_integers:
        return False
    return (
        are_aligned(*step.formats)
        and abs(float(step.output.reciprocal / step.formats[0].reciprocal) - 1) > 0.01
    )


def _drops_zero_points(step: NoeLayerPlan) -> bool:
    # A normalisation's weights meet its hidden tensor, which has no zero point.
    if step.weights is None or step.kernel is normalise:
        return False
    return bool(step.formats[0].zero and step.weights.scales.zero.any())


def _overhangs(step: NoeLayerPlan) -> bool:
    options = step.layer.attributes
    if step.layer.op != "AveragePool" or step.float_type or not options.get("count_include_pad"):
        return False
    kernel, inside = options["kernel_shape"], step.graph.specs[step.operands[0]].shape[2:]
    needed = SlidingWindow.of(step.layer, kernel, inside, step.shape[2:]).pads
    return bool(options.get("ceil_mode") and np.greater(needed, options.get("pads", 0)).any())


def _ignores_scales(step: NoeLayerPlan) -> bool:
    layer, graph = step.layer, step.graph
    scales = graph.constants.get(layer.input(2), np.zeros(0))
    if step.kernel is not resize or step.float_type or not scales.size:
        return False
    sizes = np.take(graph.specs[layer.inputs[0]].shape, layer.attributes.get("axes", range(4))) * scales
    by_corners = layer.attributes.get("coordinate_transformation_mode") == "align_corners"
    return not by_corners and not np.allclose(sizes, np.floor(sizes + 1e-3), rtol=0, atol=1e-3)


def _mistakes_percentile(step: NoeLayerPlan) -> bool:
    own = step.settings
    strategies = own.calibration_strategy_for_activation, own.calibration_strategy_for_weight
    return any(each.kind == "percentile" and each.number >= _SMALLEST_PERCENTILE for each in strategies)


def _unmatched(plan: NoePlan) -> Iterator[Finding]:
    network = plan.network
    layers = [(layer.name, rule.types) for layer, rule in zip(network.layers, network.rules, strict=True)]
    layers += [(name, ("Input",)) for name in network.graph.inputs]
    layers += [(name, ("Constant",)) for name in network.graph.constants]
    used = {override for layer in layers for override in plan.settings.picking(*layer)}
    unused = [f"{each.key}'s {each.selector}" for each in plan.settings.overrides if each not in used]
    unused += sorted(f"opt_config's {name}" for name in plan.settings.by_layer.keys() - dict(layers).keys())
    if unused:
        yield Finding(
            "unmatched-selector",
            f"No layer matches {name_some(unused)}. quant.json lists the layers' names and types.",
        )
