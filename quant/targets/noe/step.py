"""One layer as the Cix NPU runs it."""

from collections.abc import Callable
from dataclasses import dataclass

from npubench.quant.core.plan import LayerPlan
from npubench.quant.core.values import Value
from npubench.quant.targets.noe.settings import LayerSettings
from npubench.quant.targets.noe.weights import NoeWeights


@dataclass(frozen=True, kw_only=True)
class NoeLayerPlan(LayerPlan):
    """A layer with its settings and its kernel. With no `kernel`, it takes the float fallback."""

    vendor_type: str
    settings: LayerSettings
    kernel: Callable[..., Value | list[Value]] | None
    weights: NoeWeights | None = None

    @property
    def on_integers(self) -> bool:
        return bool(self.kernel) and not self.float_type

    def describe(self) -> dict[str, object]:
        pooled = self.weights.scales.pooled if self.weights else 0
        return super().describe() | {"type": self.vendor_type, "channels_sharing_a_scale": pooled or None}
