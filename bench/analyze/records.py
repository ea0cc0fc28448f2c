"""Writing up what was found of each layer as the records of an analysis."""

from collections.abc import Sequence
from dataclasses import asdict

from npubench.bench.harness.scorecard import distance_fields
from npubench.quant.analysis.layers import LayerMetrics, shares
from npubench.quant.metrics.outputs import Distance, decibels, finite_or_none
from npubench.reports.schemas.analysis import Cause, Effect, Error, Histogram, Layer, ValueRange


def error_of(total: Distance) -> Error:
    """A distance as a record."""
    return Error(**distance_fields(total))


def layer_records(ranked: Sequence[tuple[LayerMetrics, float]], sensitivity_samples: int) -> list[Layer]:
    """The ranked layers as records, each with its share of the blame."""
    parts = shares([amount for _, amount in ranked])
    return [
        _record(layer, share, sensitivity_samples) for (layer, _), share in zip(ranked, parts, strict=True)
    ]


def _record(layer: LayerMetrics, share: float, sensitivity_samples: int) -> Layer:
    fused, meter, storage, bins = layer.fused, layer.meter, layer.meter.storage, layer.profile
    record = Layer(
        name=fused.name,
        type=fused.type,
        position=layer.position,
        nodes=[node.name for node in fused.nodes],
        tensor=fused.tensor,
        format=storage.name if storage else "float",
        accumulated=error_of(meter.accumulated),
        own=error_of(layer.local) if layer.local else None,
        weight=error_of(layer.weight) if layer.weight else None,
        range=ValueRange(low=finite_or_none(meter.low), high=finite_or_none(meter.high)),
        histogram=Histogram(low=bins.low, high=bins.high, counts=bins.counts.tolist())
        if bins.counts.any()
        else None,
        cause=Cause(**asdict(layer.cause)) if layer.cause else None,
    )
    if storage:
        record.activation, record.clipping_rate = error_of(meter.activation), meter.clipping_rate
        record.representable = ValueRange(low=storage.low, high=storage.high)
    if loss := layer.sensitivity:
        record.effect = Effect(
            sqnr_db=finite_or_none(decibels(1, loss.ratio)),
            output=loss.output,
            channel=loss.channel,
            share=share,
            samples=sensitivity_samples,
            measured=layer.measured,
        )
    return record
