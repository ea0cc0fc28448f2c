"""Why a board's output holds NaN or infinity."""

from npubench.quant.analysis.target import Diagnosis


def explain_non_finite(count: int, values: int, in_float: bool, in_simulator: bool) -> Diagnosis:
    """`count` of the board's `values` are not finite. The flags tell which other runs have such values."""
    share = f"All {values:,}" if count == values else f"{count:,} of {values:,}"
    found = f"{share} values are NaN or infinite"
    if in_float:
        return Diagnosis(
            "non-finite-in-float",
            f"{found}, and the float model gives such values too.",
            "Look in the model or its input data, not on the board.",
        )
    if in_simulator:
        return Diagnosis(
            "fp16-overflow",
            f"{found}, and the simulator gives such values too: a layer overflows float16.",
            "Run `bench analyze` on this backend to find the layer, and keep it in float32.",
        )
    return Diagnosis(
        "non-finite-on-board",
        f"{found}, but none of the simulator's. The likely causes are a layer that overflows float16, a "
        "buffer read with the wrong type, and a buffer that was never written.",
        "Take the type from the tensor's descriptor. Check each call's status, and wait for the inference "
        "to end before reading. Then look for overflow with `bench analyze --backend ascend`.",
    )
