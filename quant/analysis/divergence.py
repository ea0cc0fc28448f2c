"""Where a backend that can only be watched leaves the float model."""

from collections.abc import Collection, Sequence

from npubench.quant.analysis.half import overflow_cause
from npubench.quant.analysis.layers import LayerFigures, worst_few
from npubench.quant.analysis.losses import noise_ratio
from npubench.quant.analysis.target import Diagnosis
from npubench.quant.targets.ascend.rounding import FP16_MAX

_FULL_PRECISION = "Run again with the backend's half-precision settings off (`bench backends --settings`)"


def first_divergence(layers: Sequence[LayerFigures], below_db: float, states: Collection[str]) -> str | None:
    """A state carries a late layer's error to the early ones, so a sequence's first frame is asked first."""
    layers = [layer for layer in layers if not layer.meter.is_mask and layer.site.tensor not in states]
    errors = [(layer, layer.meter.first_sample) for layer in layers if states]
    errors += [(layer, layer.meter.accumulated) for layer in layers]
    return next((layer.site.name for layer, found in errors if not found.sqnr_db >= below_db), None)


def explain_divergence(ranked: Sequence[tuple[LayerFigures, float]], below_db: float) -> None:
    for layer in worst_few(ranked):
        if layer.accumulated_ratio <= noise_ratio(below_db):
            continue
        if layer.meter.peak > FP16_MAX:
            layer.cause = overflow_cause(layer.meter.peak, f"{_FULL_PRECISION}, or scale its input down.")
        else:
            layer.cause = Diagnosis(
                "diverges",
                "Its output is further from the float model's than its inputs are.",
                f"{_FULL_PRECISION}. If it still diverges, the converted layer differs from the ONNX node.",
            )
