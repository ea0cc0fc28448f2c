"""Deciding every tensor's format and every layer's integers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from npubench.quant.core.layers import LINEAR, Operator
from npubench.quant.core.params import MASK_MAGNITUDE, QuantParams, QuantScheme
from npubench.quant.core.plan import QuantPlan, Range
from npubench.quant.core.program import QuantizedPort
from npubench.quant.targets.noe.kernels import normalisation
from npubench.quant.targets.noe.network import NoeLayerGraph
from npubench.quant.targets.noe.ranges import constant_range, tensor_settings
from npubench.quant.targets.noe.rules import OutputRule, Rule, Widths, at_width
from npubench.quant.targets.noe.settings import LayerSettings, OptimizerSettings
from npubench.quant.targets.noe.step import NoeLayerPlan
from npubench.quant.targets.noe.weights import NoeWeights, quantize_weights

# What these give no longer holds the mask that they read.
_END_MASKS = frozenset({"Exp", "GlobalMaxPool", "LogSoftmax", "MaxPool", "ReduceMax", "Sigmoid", "Softmax"})
# The NPU has no 64-bit buffers.
_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32"}
_RESTRICTED = QuantScheme("symmetric_restricted_range")


@dataclass(frozen=True, kw_only=True)
class NoePlan(QuantPlan):
    """A plan with the settings behind it. `masks` are the tensors that have to stay in float."""

    network: NoeLayerGraph
    steps: list[NoeLayerPlan]
    settings: OptimizerSettings
    masks: frozenset[str]

    def port(self, name: str) -> QuantizedPort:
        port = super().port(name)
        return replace(port, buffer_dtype=_NARROWED.get(port.buffer_dtype, port.buffer_dtype))

    def describe_settings(self) -> dict[str, str]:
        return self.settings.describe()


def make_plan(network: NoeLayerGraph, settings: OptimizerSettings, ranges: Mapping[str, Range]) -> NoePlan:
    """Plan every layer as cixbuild's optimizer would."""
    planner = Planner(network, settings, ranges)
    steps = [planner.step(layer, rule) for layer, rule in zip(network.layers, network.rules, strict=True)]
    return NoePlan(
        network=network,
        steps=steps,
        formats=planner.formats,
        ranges=planner.ranges,
        float_types=planner.float_types,
        settings=settings,
        masks=frozenset(planner.masks),
    )


class Planner:
    """Plans layers in order. A layer may be planned again, after a change to its entry in `ranges`."""

    def __init__(
        self, network: NoeLayerGraph, settings: OptimizerSettings, ranges: Mapping[str, Range]
    ) -> None:
        self._graph = network.graph
        self._settings = settings
        self._own = tensor_settings(network, settings)
        self.ranges = {name: ranges[name] for name in self._own}
        read_as_is = {name for layer in network.layers if layer.op != "MaxPool" for name in layer.reads}
        for layer in network.layers:
            name = layer.outputs[0]
            is_pooled = layer.op == "Pad" and name not in read_as_is and name not in self._graph.outputs
            if is_pooled and layer.inputs[0] in self.ranges and _is_mask(self.ranges[name]):
                # To a MaxPool, a border of -inf is as good when it saturates.
                self.ranges[name] = self.ranges[layer.inputs[0]]
        self.masks = {name for name, span in self.ranges.items() if _is_mask(span)}
        self.formats: dict[str, QuantParams] = {}
        self.float_types: dict[str, str] = {}
        for name in (name for name in self._graph.inputs if name in self._own):
            self.formats[name] = self._own_format(name, self.ranges[name].smallest < 0)
            if float_type := "float32" if name in self.masks else self._own[name].trigger_float_op:
                self.float_types[name] = float_type

    def step(self, layer: Operator, rule: Rule) -> NoeLayerPlan:
        """Plan the next layer."""
        settings = self._settings.for_layer(layer.name, *rule.types)
        operands = tuple(
            name for name in layer.inputs[: rule.operands] if name and self._graph.specs[name].is_float
        )
        for name in operands:
            if name not in self.formats:
                self._plan_constant(name)
        outputs = [name for name in layer.outputs if name in self._own]
        masked = not self.masks.isdisjoint([*operands, *outputs])
        if masked and layer.op not in _END_MASKS:
            # Calibration data with no padding leaves a mask all zero, so it is followed from its constant.
            self.masks.update(outputs)
        elif masked and rule.output is OutputRule.INHERITED:
            rule = replace(rule, output=OutputRule.SIGNED_IF_NEGATIVE)
        float_type = (
            "float32" if masked else settings.trigger_float_op or ("float16" if rule.floating else "")
        )

        formats = tuple(self.formats[name] for name in operands)
        if settings.cast_dtypes_for_lib and not float_type:
            formats = self._cast(operands, rule.widths, settings)
        rule = at_width(rule, formats, settings.activation_bits)
        for name in outputs:
            self.formats[name] = self._output_format(layer, name, rule, formats)
        if float_type:
            self.float_types |= dict.fromkeys(outputs, float_type)
        output = self.formats[outputs[0]] if outputs else QuantParams.holding(0, 0)
        step = NoeLayerPlan(
            layer,
            self._graph,
            operands,
            formats,
            output,
            float_type,
            vendor_type=rule.type,
            settings=settings,
            kernel=rule.kernel,
        )
        return (
            replace(step, weights=_quantize(step)) if layer.weight is not None and step.on_integers else step
        )

    def _plan_constant(self, name: str) -> None:
        values = self._graph.constants[name]
        self._own[name] = self._settings.for_layer(name, "Constant")
        self.ranges[name] = span = constant_range(values, self._own[name])
        if _is_mask(span):
            self.masks.add(name)
        elif values.size and not (values.flat[0] % 1 or np.any(values % 1)):
            self.formats[name] = QuantParams.holding(
                min(values.min(), -self._own[name].force_dtype_int), values.max()
            )
            return
        self.formats[name] = self._own_format(name, span.smallest < 0)

    def _own_format(self, name: str, signed: bool, bits: int = 0, span: Range | None = None) -> QuantParams:
        settings = self._own[name]
        span = Range(0, 0, 0) if name in self.masks else span or self.ranges[name]
        bits = bits or settings.activation_bits
        return QuantParams.covering(
            span.low, span.high, settings.activation_method, bits, signed or settings.force_dtype_int
        )

    def _output_format(
        self, layer: Operator, name: str, rule: Rule, inputs: tuple[QuantParams, ...]
    ) -> QuantParams:
        any_signed = any(stored.signed for stored in inputs)
        span = self.ranges[name]
        match rule.output:
            case OutputRule.INHERITED:
                return inputs[0]
            case OutputRule.JOINED:
                bits = max(stored.bits for stored in inputs)
                if len({(stored.reciprocal, stored.zero, stored.signed) for stored in inputs}) == 1:
                    return replace(inputs[0], bits=bits, restricted=False)
                return self._own_format(name, any_signed, min(bits, 16))
            case OutputRule.PROBABILITY:
                return QuantParams.covering(0, 1, _RESTRICTED, self._own[name].activation_bits, signed=False)
            case OutputRule.SIGNED_IF_AN_INPUT_IS:
                return self._own_format(name, any_signed)
            case OutputRule.SIGNED_IF_NEGATIVE:
                return self._own_format(name, span.smallest < 0)
        if layer.op == "Clip" and rule.kernel:
            low, high = np.clip([span.low, span.high], layer.attributes["min"], layer.attributes["max"])
            span = replace(span, low=low, high=high)
        return self._own_format(name, rule.output is OutputRule.SIGNED, span=span)

    def _cast(
        self, operands: tuple[str, ...], widths: Widths, settings: LayerSettings
    ) -> tuple[QuantParams, ...]:
        """The operands' formats after the Casts that give the layer types for which the NPU has a kernel."""
        formats = tuple(self.formats[name] for name in operands)
        present = {stored.storage_bits for stored in formats}
        if widths is Widths.ANY or (widths is Widths.EQUAL and len(present) == 1):
            return formats
        bits = 8 if settings.activation_bits == 8 else 16
        if widths is Widths.EQUAL and self._own[operands[0]].activation_bits == settings.activation_bits:
            bits = 16
        return tuple(self._cast_format(name, bits, widths is Widths.OWN_AND_SIGNED) for name in operands)

    def _cast_format(self, name: str, bits: int, signed: bool) -> QuantParams:
        stored, span = self.formats[name], self.ranges[name]
        signed |= stored.signed
        if (stored.storage_bits, stored.signed) == (bits, signed):
            return stored
        if stored.whole:
            return replace(stored, bits=max(bits, stored.bits), signed=signed)
        method = _RESTRICTED if bits > 8 else self._own[name].activation_method
        return QuantParams.covering(span.low, span.high, method, bits, signed)


def _is_mask(span: Range) -> bool:
    return not max(-span.low, span.high, -span.smallest) < MASK_MAGNITUDE


def _quantize(step: NoeLayerPlan) -> NoeWeights:
    layer, settings, source = step.layer, step.settings, step.formats[0]
    if step.kernel is normalisation.normalise:
        source = normalisation.hidden_format(normalisation.group_size(layer, step.graph), settings)
        settings = replace(
            settings, unify_shifts_for_aiff=settings.unify_shifts_for_aiff and layer.op == "GroupNorm"
        )
    groups = layer.attributes.get("group", 1) if layer.op in LINEAR else 1
    return quantize_weights(
        *layer.parameters, groups, source, step.output, settings, layer.op == "ConvTranspose"
    )
