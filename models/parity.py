"""Checking that a rewritten graph still computes what the file does."""

import numpy as np

from npubench.models.graph import Array, Tensors

# Shares of an output's norm. A wrong rewrite is far above these, and reordered rounding far below.
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 3e-2
# An index can flip where two scores tie.
_INTEGER_TOLERANCE = 2e-2


def first_difference(original: Tensors, rewritten: Tensors) -> str | None:
    """Words for the first output that differs by more than rounding."""
    for name, actual in rewritten.items():
        expected = original[name]
        if expected.shape != actual.shape:
            return f"{name!r} has shape {actual.shape} in place of {expected.shape}"
        error: float
        if expected.dtype.kind != "f":
            error, limit = np.count_nonzero(expected != actual) / max(1, expected.size), _INTEGER_TOLERANCE
        else:
            error = relative_error(expected.astype(np.float64), actual.astype(np.float64))
            limit = _HALF_PRECISION_TOLERANCE if expected.dtype == np.float16 else _TOLERANCE
        if not error <= limit:
            return f"{name!r} differs by {error:.1%}"
    return None


def relative_error(expected: Array, actual: Array) -> float:
    """The error's norm as a share of the expected values' norm."""
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return np.inf
    # The floor keeps an output that is nearly all zero, such as an empty mask, from magnifying rounding.
    norm = max(np.linalg.norm(expected[finite]), 1e-2 * np.sqrt(max(1, expected.size)))
    return float(np.linalg.norm(expected[finite] - actual[finite]) / norm)
