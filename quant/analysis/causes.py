"""Putting a cause to each of the worst layers."""

from collections.abc import Collection, Mapping, Sequence
from math import inf

from npubench.quant.analysis.layers import LayerFigures, worst_few
from npubench.quant.analysis.target import AnalysisTarget, Diagnosis, LayerEvidence, Storage

_UNROUNDED = Storage("float32", -inf, inf, lambda values: values)
_PREPROCESSING = Diagnosis(
    "preprocessing",
    "The chip decodes, resizes and normalises this picture itself, and its pixels differ from the "
    "reference's.",
    "Check the AIPP file's mean, scale and channel order against --mean, --std and --channels.",
)


def explain_worst(
    target: AnalysisTarget,
    ranked: Sequence[tuple[LayerFigures, float]],
    overflows: Mapping[str, int],
    decoded: Collection[str],
) -> None:
    for layer in worst_few(ranked):
        if layer.site.tensor in decoded:
            layer.cause = _PREPROCESSING
        else:
            layer.cause = target.explain(layer.site, _evidence(layer, overflows.get(layer.site.name, 0)))


def _evidence(layer: LayerFigures, overflows: int) -> LayerEvidence:
    meter, storage = layer.meter, layer.meter.storage or _UNROUNDED
    if layer.loss:
        whole, of_storage, of_clipping = layer.loss.ratio, layer.storage_loss, layer.clipping_loss
    else:
        whole, of_storage = layer.own.mse if layer.own else 0, meter.activation.mse
        # Rounding alone gives a mean squared error of step^2 / 12.
        of_clipping = of_storage - storage.step**2 / 12 if meter.clipping_rate else 0
    return LayerEvidence(
        storage=storage,
        from_storage=of_storage >= whole / 2,
        from_clipping=of_clipping > of_storage / 2,
        clipping_rate=meter.clipping_rate,
        peak=meter.peak,
        levels=layer.profile.levels(),
        overflows=overflows,
    )
