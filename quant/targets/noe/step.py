"""One layer with everything decided about it."""

from collections.abc import Callable
from dataclasses import dataclass

from npubench.models.graph import Graph
from npubench.quant.core.params import QuantParams
from npubench.quant.targets.noe.operators import Operator
from npubench.quant.targets.noe.settings import LayerSettings
from npubench.quant.targets.noe.values import Value
from npubench.quant.targets.noe.weights import QuantizedWeights


@dataclass(frozen=True)
class LayerPlan:
    """`operands` are the float tensors that the layer reads as integers, in `formats`.

    `output` is the format of all its float outputs. A layer that runs in `float_type` has one too, for
    integer layers that read from it. An integer layer with no `kernel` follows the natural rule.
    """

    layer: Operator
    graph: Graph
    settings: LayerSettings
    operands: tuple[str, ...]
    formats: tuple[QuantParams, ...]
    output: QuantParams
    kernel: Callable[..., Value | list[Value]] | None
    float_type: str = ""
    weights: QuantizedWeights | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first output."""
        return self.graph.specs[self.layer.outputs[0]].shape
