"""float16 as a number format, and the ways in which it loses accuracy."""

import numpy as np

from npubench.models.graph import Array
from npubench.quant.analysis.target import Diagnosis, LayerEvidence, Storage
from npubench.quant.targets.ascend.rounding import FP16_MAX, to_fp16

_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)


def half_storage(saturate: bool) -> Storage:
    def store(values: Array) -> Array:
        return to_fp16(values, saturate).astype(values.dtype)

    return Storage("float16", -FP16_MAX, FP16_MAX, store)


def overflow_cause(peak: float, next_step: str) -> Diagnosis:
    reach = (
        f"Its values reach {peak:.3g}"
        if peak > FP16_MAX
        else "Values that it reads or computes are too large"
    )
    return Diagnosis("fp16-overflow", f"{reach}, and float16 ends at {FP16_MAX:.0f}.", next_step)


def explain_half(evidence: LayerEvidence, keep_in_float32: str) -> Diagnosis:
    """`keep_in_float32` says how this backend is told to."""
    if evidence.overflows or evidence.clipping_rate:
        return overflow_cause(
            evidence.peak,
            f"Scale its input down, or keep it in float32 with the layers that read it until the values are "
            f"small again: {keep_in_float32}",
        )
    if len(evidence.levels) and (level := float(np.median(evidence.levels))) < _SMALLEST_NORMAL:
        return Diagnosis(
            "fp16-underflow",
            f"Its values are typically {level:.2g}. Below {_SMALLEST_NORMAL:.2g}, float16 loses its digits.",
            f"Scale it up and its readers down, or keep them all in float32: {keep_in_float32}",
        )
    part = "output" if evidence.from_storage else "weights and operands"
    return Diagnosis(
        "fp16-rounding",
        f"float16 keeps three digits of its {part}, and nothing else is wrong with it.",
        f"If that is too few, keep it in float32: {keep_in_float32}",
    )
