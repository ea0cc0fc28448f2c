"""float16 and integers as number formats, and the ways in which each loses accuracy."""

from typing import NamedTuple

import numpy as np

from npubench.models.graph import Array
from npubench.quant.analysis.target import Diagnosis, LayerEvidence, Storage
from npubench.quant.core.float16 import FP16_MAX, FP16_SMALLEST_NORMAL, to_fp16
from npubench.quant.core.params import QuantParams

# Each is well above what a healthy layer shows: channels within 4x of each other, and a peak 10 to 20 times
# the typical value.
UNLIKE_CHANNELS = 8
OUTLYING_PEAK = 48


class Advice(NamedTuple):
    """How a quantizer is told to give one tensor more bits, to clip its outliers, and to clip nothing."""

    wider: str
    clip: str
    cover: str


def half_storage(saturate: bool) -> Storage:
    """Rounding to float16, which overflows to its largest number or else to infinity."""

    def store(values: Array) -> Array:
        return to_fp16(values, saturate).astype(values.dtype)

    return Storage("float16", -FP16_MAX, FP16_MAX, store)


def overflow_cause(peak: float, next_step: str) -> Diagnosis:
    """The diagnosis of a layer that overflows float16."""
    reach = (
        f"Its values reach {peak:.3g}"
        if peak > FP16_MAX
        else "Values that it reads or computes are too large"
    )
    return Diagnosis("fp16-overflow", f"{reach}, and float16 ends at {FP16_MAX:.0f}.", next_step)


def explain_half(evidence: LayerEvidence, keep_in_float32: str) -> Diagnosis:
    """Why a layer loses accuracy in float16. `keep_in_float32` says how a backend is told to."""
    if evidence.overflows or evidence.clipping_rate:
        return overflow_cause(
            evidence.peak,
            f"Scale its input down, or keep it in float32 with the layers that read it until the values are "
            f"small again: {keep_in_float32}",
        )
    if len(evidence.levels) and (level := float(np.median(evidence.levels))) < FP16_SMALLEST_NORMAL:
        return Diagnosis(
            "fp16-underflow",
            f"Its values are typically {level:.2g}. Below {FP16_SMALLEST_NORMAL:.2g}, float16 loses its "
            "digits.",
            f"Scale it up and its readers down, or keep them all in float32: {keep_in_float32}",
        )
    part = "output" if evidence.from_storage else "weights and operands"
    return Diagnosis(
        "fp16-rounding",
        f"float16 keeps three digits of its {part}, and nothing else is wrong with it.",
        f"If that is too few, keep it in float32: {keep_in_float32}",
    )


def integer_storage(stored: QuantParams) -> Storage:
    """Fake quantization to an integer format."""
    step, limits = np.float32(1) / stored.reciprocal, stored.centred_limits

    def store(values: Array) -> Array:
        scaled = np.atleast_1d(np.multiply(values, stored.reciprocal, dtype=np.float32))
        np.clip(np.rint(scaled, out=scaled), *limits, out=scaled)
        scaled *= step
        return scaled.reshape(values.shape).astype(values.dtype, copy=False)

    return Storage(stored.dtype.name, float(limits[0] * step), float(limits[1] * step), store, float(step))


def explain_integers(evidence: LayerEvidence, advice: Advice) -> Diagnosis:
    """Why rounding and clipping a layer's output to integers loses accuracy."""
    storage, levels = evidence.storage, evidence.levels
    imbalance = channel_imbalance(levels)
    outlying = evidence.peak / float(levels[-1]) if len(levels) else 0
    clips = evidence.from_clipping
    if not clips and imbalance / UNLIKE_CHANNELS >= max(1, outlying / OUTLYING_PEAK):
        return Diagnosis(
            "channel-ranges",
            f"Its channels differ {imbalance:,.0f}x in range and share one scale, so the typical value of a "
            f"small one is {levels[-1] / imbalance / storage.step:.2g} steps.",
            f"Run bench tune, which equalizes channels; or {advice.wider}",
        )
    if outlying >= OUTLYING_PEAK and not clips:
        typical = float(np.median(levels))
        return Diagnosis(
            "outliers",
            f"A few values reach {evidence.peak:.3g} where the typical one is {typical:.3g}, which is "
            f"{typical / storage.step:.2g} steps.",
            f"If they matter, {advice.wider}. If not, clip them: {advice.clip}",
        )
    if clips:
        rare = outlying >= OUTLYING_PEAK
        which = "Outliers" if rare else f"{100 * evidence.clipping_rate:.2g}% of its values"
        return Diagnosis(
            "outliers" if rare else "clipping",
            f"{which} lie outside its calibrated range of {storage.low:.3g} to {storage.high:.3g}; they "
            f"reach {evidence.peak:.3g}, and the outputs depend on them.",
            f"Calibrate on data like the evaluation data, or widen its range: {advice.cover}",
        )
    return Diagnosis(
        "rounding",
        f"The outputs are sensitive to its step of {storage.step:.3g}. Its channels differ {imbalance:.1f}x "
        f"in range, and its peak is {outlying:.0f}x the widest one's typical value.",
        advice.wider[0].upper() + advice.wider[1:],
    )


def channel_imbalance(sizes: Array) -> float:
    """The largest of the sorted sizes over their lower quartile, so that a few dead channels do not count."""
    live = sizes[sizes > 0]
    return float(live[-1] / live[len(live) // 4]) if len(live) else 1.0
