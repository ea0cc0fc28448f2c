"""Pooling and interpolation on fp16 blobs."""

from functools import cache, partial, reduce
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from npubench.models.graph import Array
from npubench.quant.targets.ncnn.param import NcnnLayer
from npubench.quant.targets.ncnn_arm import half
from npubench.quant.targets.ncnn_arm.kernel import Kernel, Setup
from npubench.quant.targets.ncnn_arm.sums import Filters, padded_to_lanes
from npubench.quant.targets.ncnn_arm.windows import SAME_LOWER, SAME_UPPER, Pair, Window, pair

_AVERAGE, _FULL_PADDING = 1, 0
_SAME = {2: SAME_UPPER, 3: SAME_LOWER}
_BILINEAR, _BICUBIC = 2, 3
# The sharpness of Keys's cubic kernel.
_A = -0.75


def pooling(setup: Setup) -> Kernel | None:
    """A global average is summed in float32, and so is any average without fp16 arithmetic."""
    layer = setup.layer
    if layer.integer(0) == _AVERAGE:
        return partial(_average, setup) if setup.flags.fp16_arithmetic and not layer.integer(4) else None

    def maximum(blob: Array) -> Array:
        # Arm's vector maximum keeps a NaN, and its scalar one does not.
        larger = np.maximum if setup.flags.packing(len(blob)) > 1 else np.fmax
        if layer.integer(4):
            return np.asarray(larger.reduce(blob.reshape(len(blob), -1), axis=1))
        window = _window(layer, blob)
        views = sliding_window_view(window.pad(blob, -np.inf), window.size, (0, 1))
        views = views[:: window.stride[0], :: window.stride[1]]
        return np.moveaxis(reduce(larger, (views[..., *tap] for tap in np.ndindex(window.size))), -1, 0)

    return maximum


def _stated_pads(layer: NcnnLayer) -> tuple[Pair, Pair]:
    top, left = pair(layer, 3, 0)
    return (top, layer.integer(15, top)), (left, layer.integer(14, left))


def _window(layer: NcnnLayer, blob: Array) -> Window:
    size, stride, pads = pair(layer, 1, 0), pair(layer, 2, 1), _stated_pads(layer)
    if same := _SAME.get(layer.integer(5)):
        pads = (same, same), (same, same)
    elif layer.integer(5) == _FULL_PADDING:
        down, across = (-(np.add(blob.shape[1:], np.sum(pads, 1)) - size) % stride).tolist()
        pads = (pads[0][0], pads[0][1] + down), (pads[1][0], pads[1][1] + across)
    return Window(size, (1, 1), stride, pads)


def _average(setup: Setup, blob: Array) -> Array:
    layer, window = setup.layer, _window(setup.layer, blob)
    x, counts = window.pad(blob, channels=padded_to_lanes(len(blob))), []
    # ncnn counts the padding that it works out for SAME as part of the image.
    for axis, (before, after) in enumerate(_stated_pads(layer) if layer.integer(5) in _SAME else window.pads):
        counted = np.ones(x.shape[axis], np.float32)
        if not layer.integer(6):
            counted[:before] = counted[len(counted) - after :] = 0
        counts.append(sliding_window_view(counted, window.size[axis])[:: window.stride[axis]].sum(axis=1))
    area, places = np.multiply.outer(*counts)[..., None], window.places(x)
    ones = Filters(np.ones((1, len(blob), prod(window.size)), np.float32), depthwise=True)
    sums = ones.gather(x, places.ravel(), window.taps(x), threads=setup.threads).reshape(*places.shape, -1)
    is_packed = setup.flags.packing(len(blob)) > 1
    return np.moveaxis(
        half.multiply(sums, half.divide(1, area)) if is_packed else half.divide(sums, area), -1, 0
    )


def interp(setup: Setup) -> Kernel | None:
    """Bilinear and bicubic Interp: along the rows, then down the columns."""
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
            length, wanted = x.shape[axis + 1], shapes[key][axis + 1]
            # A stated scale is sampled as it is, though the size that comes of it is rounded down.
            is_scaled = not (others or layer.integer(4) or "9" in layer.settings)
            step = 1 / layer.number(axis + 4 - x.ndim, 1) if is_scaled else length / wanted
            taps = _taps(length, wanted, step, layer.integer(0), layer.integer(6))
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
def _taps(length: int, wanted: int, step: float, kind: int, aligns_corners: int) -> tuple[Array, Array]:
    """For each tap and output, the input's index and its weight."""
    steps = np.arange(wanted)
    centres = steps * ((length - 1) / max(wanted - 1, 1)) if aligns_corners else (steps + 0.5) * step - 0.5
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
