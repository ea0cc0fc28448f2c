"""The fp16 functions that ncnn approximates, as tables over all 65,536 inputs.

scripts/arm/measure_functions.py reads them off the real build.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from npubench.models.graph import Array

TABLES = Path(__file__).with_name("functions.npz")
#: The `op_type` of each UnaryOp whose vector form is not the float32 function rounded.
UNARY_OPS = {
    **{2: "floor", 3: "ceil", 6: "rsqrt", 7: "exp", 8: "log", 9: "sin", 10: "cos", 15: "reciprocal"},
    **{16: "tanh", 17: "log10", 21: "expm1", 22: "sinh", 23: "asinh", 24: "cosh", 25: "acosh"},
    **{26: "atanh", 27: "log1p"},
}


@cache
def measured(name: str) -> Array:
    """A table for `half.look_up`."""
    with np.load(TABLES) as tables:
        bits: Array = tables[name].cumsum(dtype=np.uint16)
    return bits.view(np.float16).astype(np.float32)


def save_tables(tables: Mapping[str, Array]) -> None:
    """Neighbouring results differ little, so their differences are stored, which compress well."""
    bits = {name: table.astype(np.float16).view(np.uint16) for name, table in tables.items()}
    steps = {name: np.diff(each, prepend=np.uint16(0)) for name, each in bits.items()}
    np.savez_compressed(TABLES, allow_pickle=False, **steps)
