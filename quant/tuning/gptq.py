"""Choosing a layer's integer weights, biases and multipliers so that its outputs come closest to a target.

Everything is in steps: the inputs are the integers that the layer reads, and the weights turn them into
steps of its output. Arrays have the convolution's groups along their first axis.
"""

from dataclasses import dataclass

import numpy as np

from npubench.models.graph import Array

_LARGEST = 127
_MULTIPLIER_BITS = 8
_SHARED_SHIFT_BITS = 15
# Wider layers are solved in blocks of inputs, each making up for the error of those before it.
_BLOCK = 1536
_LAZY_COLUMNS = 64
_LEAST_DAMPING = 1e-4


@dataclass(frozen=True)
class Evidence:
    """`inputs` is (groups, inputs, rows). `errors` is (groups, outputs, rows): the target less what the
    unrounded weights give, and zero where a rectifier hides the difference."""

    inputs: Array
    errors: Array


@dataclass(frozen=True)
class Rounded:
    """The new weights are `integers * factors`. `shifts` is to be added to the biases."""

    integers: Array
    factors: Array
    shifts: Array


def exact_factors(weights: Array, least: Array | float) -> Array:
    """For each channel, the multiplier nearest to what it needs, of those that the NPU holds exactly.

    A multiplier has 8 bits, and is a whole multiple of 2^-15 of the layer's largest. A dead channel gets that
    smallest one, where it would otherwise break the shared shift for all the others.
    """
    wanted = np.maximum(abs(weights).max(axis=-1, keepdims=True).astype(np.float64) / _LARGEST, least)
    fraction, exponent = np.frexp(wanted)
    multiplier = np.rint(np.ldexp(fraction, _MULTIPLIER_BITS))
    # At 255 the vendor's choice of shift turns on the last bit of a scale.
    multiplier[multiplier == 255] = 256
    factors = np.ldexp(multiplier, exponent - _MULTIPLIER_BITS)
    unit = np.ldexp(1.0, np.frexp(factors.max())[1] - _SHARED_SHIFT_BITS)
    exact: Array = np.ceil(factors / unit) * unit
    return exact


def round_weights(weights: Array, evidence: Evidence | None, least: Array | float) -> Rounded:
    """`weights` is (groups, outputs, inputs). The evidence is used up; without any, rounding is plain."""
    if evidence is None:
        factors = exact_factors(weights, least)
        integers = np.where(
            (peaks := _peaks(weights)) != 0, peaks, np.rint(weights / factors).clip(-_LARGEST, _LARGEST)
        )
        return Rounded(integers, factors, np.zeros(weights.shape[:2]))
    width, rows = evidence.inputs.shape[1:]
    means, offsets = evidence.inputs.mean(axis=2, keepdims=True), evidence.errors.mean(axis=2, keepdims=True)
    inputs, errors = evidence.inputs, evidence.errors
    inputs -= means
    errors -= offsets
    wanted, integers = weights.astype(np.float64), np.empty(weights.shape)
    size = -(-width // -(-width // _BLOCK))
    for start in range(0, width, size):
        block = slice(start, start + size)
        part = inputs[:, block]
        gram = (part @ part.mT).astype(np.float64)
        # With few rows for each unknown, most of what the data shows is chance. The 1 is for silent inputs.
        ridge = np.trace(gram, axis1=1, axis2=2)[:, None, None] / part.shape[1] + rows
        ridge = ridge * (part.shape[1] / rows + _LEAST_DAMPING) * np.eye(part.shape[1])
        wanted[..., block] += np.linalg.solve(gram + 2 * ridge, part @ errors.mT).mT
        if not start:
            factors, peaks = exact_factors(wanted, least), _peaks(wanted)
        integers[..., block] = _round_in_turn(
            wanted[..., block] / factors, gram + ridge / 4, peaks[..., block]
        )
        if block.stop < width:
            errors -= (integers[..., block] * factors - weights[..., block]).astype(np.float32) @ part
    return Rounded(integers, factors, (offsets - (integers * factors - weights) @ means)[..., 0])


def _peaks(weights: Array) -> Array:
    """127 or -127 at each channel's largest weight, from which the vendor takes the scale. Zero elsewhere."""
    largest = np.arange(weights.shape[-1]) == abs(weights).argmax(axis=-1, keepdims=True)
    peaks: Array = largest * np.where(weights < 0, -_LARGEST, _LARGEST)
    return peaks


def _round_in_turn(weights: Array, gram: Array, peaks: Array) -> Array:
    """GPTQ: round one input's weights at a time, and let those not yet rounded make up for the error."""
    urgency = np.diagonal(gram, axis1=1, axis2=2) + np.where((peaks != 0).all(axis=1), np.inf, 0)
    order, groups = np.argsort(urgency, axis=1), np.arange(len(gram))[:, None]
    lower = np.linalg.cholesky(gram[groups[..., None], order[:, :, None], order[:, None, :]])
    feedback = np.ascontiguousarray((lower / np.diagonal(lower, axis1=1, axis2=2)[:, None]).mT, np.float32)
    wanted, forced = weights.mT[groups, order].astype(np.float32), peaks.mT[groups, order]
    lowest, highest = (np.where(forced != 0, forced, end).astype(np.float32) for end in (-_LARGEST, _LARGEST))
    integers, lost = np.empty_like(wanted), np.zeros_like(wanted)
    for stop in range(wanted.shape[1], 0, -_LAZY_COLUMNS):
        start = max(stop - _LAZY_COLUMNS, 0)
        owed = wanted[:, start:stop] + feedback[:, start:stop, stop:] @ lost[:, stop:]
        for at in reversed(range(start, stop)):
            value = (
                owed[:, at - start] + (feedback[:, at, None, at + 1 : stop] @ lost[:, at + 1 : stop])[:, 0]
            )
            integers[:, at] = np.minimum(np.maximum(np.rint(value), lowest[:, at]), highest[:, at])
            lost[:, at] = wanted[:, at] - integers[:, at]
    return integers[groups, np.argsort(order, axis=1)].mT
