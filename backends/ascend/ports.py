"""Between what a model's buffers hold and what its graph reads and writes."""

import numpy as np

from npubench.backends.ascend.header import Port
from npubench.models.graph import Array
from npubench.quant.core.float16 import to_fp16
from npubench.quant.targets.ascend.soc import Overflow


def from_buffer(port: Port, stored: Array) -> Array:
    """What the graph reads from an input buffer, after any AIPP."""
    values = port.aipp.apply(stored) if port.aipp else stored
    return values.astype(port.model_dtype, copy=False)


def to_buffer(port: Port, values: Array, overflow: Overflow) -> Array:
    """Values in a buffer's type, rounded and limited as the chip does."""
    dtype = np.dtype(port.dtype)
    if values.dtype.kind == "f" and dtype == np.float16:
        return to_fp16(values, saturate=overflow == "saturate")
    if values.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        # The step down keeps the top of a 64-bit range from rounding up and out of it.
        top = np.nextafter(limits.max + 1.0, 0)
        values = np.clip(np.nan_to_num(values.astype(np.float64)), limits.min, top)
    return np.asarray(values, dtype, order="C")
