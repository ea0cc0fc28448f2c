"""The one table of what tuning knows about each operator, as a float function and on any target."""

from dataclasses import dataclass, replace
from math import inf
from typing import Literal

from npubench.models.graph import Node

Interval = tuple[float, float]

UNBOUNDED = (-inf, inf)


@dataclass(frozen=True)
class OperatorFacts:
    """The properties of one operator. The defaults claim nothing but that its axes keep their meaning."""

    #: What it can give.
    output_range: Interval = UNBOUNDED
    #: Beyond these inputs, its 8-bit result no longer changes.
    saturation_range: Interval = UNBOUNDED
    #: Its mean squared slope, over typical inputs.
    squared_slope: float = 1
    #: f(s * x) = s * f(x) for a positive s, channel by channel.
    scale_equivariant: bool = False
    #: In a product, it is the factor that opens and closes the other.
    gate: bool = False
    #: It averages, and so evens out independent noise.
    averages: bool = False
    #: Where it has the channels of its input and output: on axis 1, or on the last.
    channels: Literal["first", "last"] | None = None
    #: An axis means the same in its inputs and outputs, where their ranks are equal.
    keeps_axes: bool = True


_NOTHING_KNOWN = OperatorFacts()
_CHANNELS_FIRST = OperatorFacts(channels="first")
_POOL = replace(_CHANNELS_FIRST, scale_equivariant=True)
_FACTS = {
    "Gelu": OperatorFacts((-0.17, inf), (-4, inf)),
    "HardSigmoid": OperatorFacts((0, 1), squared_slope=0.02, gate=True),
    "HardSwish": OperatorFacts((-0.375, inf), (-3, inf), 0.5),
    "Mish": OperatorFacts((-0.31, inf)),
    "ReduceMean": OperatorFacts(averages=True),
    "Relu": OperatorFacts((0, inf), (0, inf), 0.5, scale_equivariant=True),
    "Relu6": OperatorFacts((0, 6), (0, 6), 0.5, gate=True),
    "SiLU": OperatorFacts((-0.279, inf), (-8, inf), 0.5),
    "Sigmoid": OperatorFacts((0, 1), (-6.5, 6.5), 0.03, gate=True),
    "Softmax": OperatorFacts((0, 1)),
    "Tanh": OperatorFacts((-1, 1), (-3.5, 3.5), 0.5),
    **dict.fromkeys(("Softplus", "Square"), OperatorFacts((0, inf))),
    **dict.fromkeys(("Identity", "LeakyRelu", "PRelu", "Resize"), OperatorFacts(scale_equivariant=True)),
    **dict.fromkeys(("GlobalMaxPool", "MaxPool"), _POOL),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), replace(_POOL, averages=True)),
    **dict.fromkeys(("Conv", "Convolution", "ConvTranspose", "GroupNorm", "InstanceNorm"), _CHANNELS_FIRST),
    **dict.fromkeys(("FullyConnected", "LayerNorm"), OperatorFacts(channels="last")),
    **dict.fromkeys(("Einsum", "MatMul", "Transpose"), OperatorFacts(keeps_axes=False)),
    **dict.fromkeys(
        ("Flatten", "Reshape", "Squeeze", "Unsqueeze"),
        OperatorFacts(scale_equivariant=True, keeps_axes=False),
    ),
}


def facts_of(layer: Node) -> OperatorFacts:
    """The facts of a layer's operator, given its attributes. A fused activation has facts of its own."""
    facts, options = _FACTS.get(layer.op, _NOTHING_KNOWN), layer.attributes
    if layer.op == "Clip" and "min" in options:
        bounds = options["min"], options["max"]
        return OperatorFacts(bounds, bounds)
    if layer.op == "HardSigmoid" and (slope := options.get("alpha", 0.2)) > 0:
        offset = options.get("beta", 0.5)
        return replace(facts, saturation_range=(-offset / slope, (1 - offset) / slope))
    return facts
