"""Average pooling and interpolation in fp16 arithmetic."""

from dataclasses import replace
from functools import cache
from math import prod

import numpy as np

from npubench.models.graph import Array
from npubench.quant.targets.ncnn_arm import half
from npubench.quant.targets.ncnn_arm.kernel import Kernel, Setup
from npubench.quant.targets.ncnn_arm.sums import Filters, padded_to_lanes
from npubench.quant.targets.ncnn_arm.windows import SAME_LOWER, SAME_UPPER, Window, pair

_AVERAGE, _FULL_PADDING = 1, 0
_BILINEAR, _BICUBIC = 2, 3
# The sharpness of Keys's cubic kernel.
_A = -0.75


def pooling(setup: Setup) -> Kernel | None:
    """A maximum is exact, and a global average is summed in float32."""
    layer, mode = setup.layer, setup.layer.integer(5)
    if layer.integer(0) != _AVERAGE or layer.integer(4):
        return None
    top, left = pair(layer, 3, 0)
    stated = (top, layer.integer(15, top)), (left, layer.integer(14, left))
    same = {2: SAME_UPPER, 3: SAME_LOWER}.get(mode)
    plain = Window(pair(layer, 1, 0), (1, 1), pair(layer, 2, 1), ((same, same),) * 2 if same else stated)

    def run(blob: Array) -> Array:
        window, counts = plain, []
        if mode == _FULL_PADDING:
            tails = -(np.add(blob.shape[1:], np.sum(stated, 1)) - plain.size) % plain.stride
            down, across = (
                (before, after + int(tail)) for (before, after), tail in zip(stated, tails, strict=True)
            )
            window = replace(plain, pads=(down, across))
        x = window.pad(blob, channels=padded_to_lanes(len(blob)))
        for axis, (before, after) in enumerate(stated):
            inside = np.ones(x.shape[axis], np.float32)
            if not layer.integer(6):
                inside[:before] = inside[len(inside) - (after if same else window.pads[axis][1]) :] = 0
            counts.append(
                np.convolve(inside, np.ones(window.size[axis], np.float32), "valid")[:: window.stride[axis]]
            )
        area = np.multiply.outer(*counts)[..., None]
        places, ones = window.places(x), np.ones((1, len(blob), prod(window.size)), np.float32)
        sums = Filters(ones, depthwise=True).gather(x, places.ravel(), window.taps(x), threads=setup.threads)
        sums = sums.reshape(*places.shape, -1)
        is_packed = setup.flags.packing(len(blob)) > 1
        return (
            half.multiply(sums, half.divide(1, area)) if is_packed else half.divide(sums, area)
        ).transpose(2, 0, 1)

    return run


def interp(setup: Setup) -> Kernel | None:
    layer = setup.layer
    if layer.integer(0) not in (_BILINEAR, _BICUBIC):
        return None
    shapes: dict[tuple[tuple[int, ...], ...], tuple[int, ...]] = {}

    def run(x: Array, *others: Array) -> Array:
        if x.ndim == 1 or 1 in x.shape[1:]:
            return setup.in_float32(x, *others)
        # The size may be an expression over other blobs, which ncnn knows best how to read.
        key = tuple(blob.shape for blob in (x, *others))
        if key not in shapes:
            shapes[key] = setup.in_float32(x, *others).shape
        result = np.moveaxis(x, 0, -1)
        for axis in reversed(range(x.ndim - 1)) if shapes[key] != x.shape else ():
            taps = _taps(x.shape[axis + 1], shapes[key][axis + 1], layer.integer(0), layer.integer(6))
            # Along a row, channels that are not packed are blended one at a time, in float32.
            rounds_each = setup.flags.packing(len(x)) > 1 or axis < x.ndim - 2
            result = _blend(result, axis, *taps, rounds_each)
        return np.moveaxis(result, -1, 0)

    return run


def _blend(x: Array, axis: int, places: Array, weights: Array, rounds_each: bool) -> Array:
    """The weighted sum of each tap's `places` along an axis."""
    total = None
    for place, weight in zip(places, weights, strict=True):
        term = x.take(place, axis)
        term *= weight.reshape(-1, *[1] * (x.ndim - 1 - axis))
        if total is not None:
            term += total
        total = half.round_in_place(term) if rounds_each else term
    assert total is not None
    return total if rounds_each else half.round_in_place(total)


@cache
def _taps(length: int, wanted: int, kind: int, aligns_corners: int) -> tuple[Array, Array]:
    """For each tap and output, the input's index and its weight."""
    steps = np.arange(wanted)
    if aligns_corners:
        centres = steps * ((length - 1) / max(wanted - 1, 1))
    else:
        centres = (steps + 0.5) * (length / wanted) - 0.5
    before, t = np.divmod(centres.astype(np.float32), 1)
    if kind == _BILINEAR:
        weights = half.rounded([1 - t, t])
    else:
        near = [((_A + 2) * distance - (_A + 3)) * distance**2 + 1 for distance in (t, 1 - t)]
        three = half.rounded([_A * t * (t - 1) ** 2, *near])
        weights = half.rounded([*three, 1 - three.sum(0)])
    # At an edge the window moves inside, and the weights of what lay outside go to the edge's pixel.
    offsets = np.arange(len(weights))[:, None]
    reached = (before.astype(np.int64) + 1 - len(weights) // 2 + offsets).clip(0, length - 1)
    first = np.minimum(reached[0], max(0, length - len(weights)))
    merged = np.zeros_like(weights)
    np.add.at(merged, (reached - first, steps), weights)
    return np.minimum(first + offsets, length - 1), half.round_in_place(merged)
