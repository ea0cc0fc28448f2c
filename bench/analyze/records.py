"""Writing up what was found of each layer as the records of an analysis."""

from collections.abc import Sequence
from dataclasses import asdict

from npubench.quant.analysis.layers import LayerFigures, shares
from npubench.quant.metrics.outputs import Distance, decibels, finite_or_none
from npubench.reports.schemas.analysis import Cause, Effect, Error, Histogram, Layer, Range


def error_of(total: Distance) -> Error:
    return Error(
        sqnr_db=finite_or_none(total.sqnr_db),
        cosine=finite_or_none(total.cosine),
        mse=finite_or_none(total.mse),
    )


def layer_records(ranked: Sequence[tuple[LayerFigures, float]], effect_samples: int) -> list[Layer]:
    parts = shares([amount for _, amount in ranked])
    return [_record(layer, share, effect_samples) for (layer, _), share in zip(ranked, parts, strict=True)]


def _record(layer: LayerFigures, share: float, effect_samples: int) -> Layer:
    site, meter, storage, bins = layer.site, layer.meter, layer.meter.storage, layer.profile
    record = Layer(
        name=site.name,
        type=site.type,
        position=layer.position,
        nodes=[node.name for node in site.nodes],
        tensor=site.tensor,
        format=storage.name if storage else "float",
        accumulated=error_of(meter.accumulated),
        own=error_of(layer.own) if layer.own else None,
        weight=error_of(layer.weight) if layer.weight else None,
        range=Range(low=finite_or_none(meter.low), high=finite_or_none(meter.high)),
        histogram=Histogram(low=bins.low, high=bins.high, counts=bins.counts.tolist())
        if bins.counts.any()
        else None,
        cause=Cause(**asdict(layer.cause)) if layer.cause else None,
    )
    if storage:
        record.activation, record.clipping_rate = error_of(meter.activation), meter.clipping_rate
        record.representable = Range(low=storage.low, high=storage.high)
    if loss := layer.loss:
        record.effect = Effect(
            sqnr_db=finite_or_none(decibels(1, loss.ratio)),
            output=loss.output,
            channel=loss.channel,
            share=share,
            samples=effect_samples,
            measured=layer.measured,
        )
    return record
