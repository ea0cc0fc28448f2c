"""Convolutions in fp16 arithmetic: which of its kernels ncnn takes, and the order of that kernel's sums."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from math import inf, prod

import numpy as np

from npubench.models.graph import Array
from npubench.quant.targets.ncnn_arm import half
from npubench.quant.targets.ncnn_arm.kernel import Function, Kernel, Rule, Setup
from npubench.quant.targets.ncnn_arm.sums import (
    Filters,
    Order,
    across_lanes,
    interleaved,
    padded_to_lanes,
    pairs,
)
from npubench.quant.targets.ncnn_arm.windows import SAME_LOWER, SAME_UPPER, Window, split_evenly
from npubench.quant.targets.ncnn_arm.winograd import Winograd

# ncnn weighs a layer against the core's L2 cache, which is this large on the Pi 5, RK3588 and Orion O6.
_L2_BYTES = 512 * 1024
# A kernel takes columns four at a time, and may split those that are left over between more accumulators.
# These say how many for each of the last columns, by the width's remainder.
_Edges = tuple[tuple[int, ...], ...]
_WHOLE_EDGES: _Edges = ((), (), (), ())
_SPLIT_EDGES: _Edges = ((), (4,), (2, 2), (2, 2, 4))
# The kernels in assembly, by the packing of input and output, then the window's size and stride.
_ASSEMBLY = {
    **dict.fromkeys([(8, 8, 3, 1), (8, 8, 3, 2), (8, 8, 5, 1), (8, 8, 5, 2), (4, 4, 3, 1)], _SPLIT_EDGES),
    **dict.fromkeys([(1, 8, 3, 1), (1, 8, 3, 2), (1, 4, 3, 1), (1, 4, 3, 2)], _WHOLE_EDGES),
    (1, 8, 7, 2): ((), (4,), (4, 4), (4, 4, 4)),
}
# With this many inputs and outputs, even these go through a matrix product.
_TOO_WIDE_FOR_ASSEMBLY: dict[tuple[int, ...], tuple[float, float]] = {
    (8, 8, 3, 2): (64, 128),
    (8, 8, 5, 2): (16, 88),
}
# The pixel that each tap reads in a `misread_column`.
_MISREAD_TAPS = [0, 1, 2, 3, 4, 2, 6, 7, 2]


class _Algorithm(Enum):
    WINOGRAD = auto()
    PRODUCT = auto()
    ASSEMBLY = auto()
    GENERAL = auto()


def convolution(setup: Setup) -> Kernel | None:
    """Convolution, ConvolutionDepthWise and Convolution1D."""
    layer, window = setup.layer, Window.of_convolution(setup.layer)
    outputs, groups = layer.integer(0), layer.integer(7, 1)
    weights, bias = setup.weights[0].reshape(outputs, -1, *window.size), _bias(setup)
    inputs, room = weights.shape[1], None
    if layer.type == "ConvolutionDepthWise" and (inputs, outputs) == (1, groups):
        if setup.packing(outputs) == 1 and _square(window) not in ((3, 1), (3, 2)):
            return None
        in_assembly = setup.packing(outputs) == 8 and _square(window) in ((3, 1), (3, 2))
        slide, room = depthwise(window, weights, bias, setup.threads, in_assembly), padded_to_lanes(outputs)
    else:
        parts = zip(np.split(weights, groups), np.split(bias, groups), strict=True)
        slide = _by_group([_dense(setup, window, *part) for part in parts])
    border = float(half.rounded(layer.number(18)))

    def run(blob: Array) -> Array:
        # A row of samples is a picture of height 1, and a vector one of a single pixel.
        picture = blob.reshape(len(blob), 1, -1) if blob.ndim < 3 else blob
        result = slide(window.pad(picture, border, room)).transpose(2, 0, 1)
        return result if blob.ndim == 3 else result.reshape(outputs, *[-1] * (blob.ndim - 1))

    return run


def depthwise(
    window: Window, weights: Array, bias: Array | None, threads: int, in_assembly: bool = False
) -> Function:
    """Each channel's own filter, over a padded picture whose channels fill whole vectors."""
    filters = Filters(weights.reshape(1, len(weights), -1), depthwise=True)
    terms = np.arange(filters.terms)

    def slide(x: Array) -> Array:
        places, taps = window.places(x), window.taps(x)
        result = filters.gather(x, places.ravel(), taps, 0, bias, None, threads).reshape(*places.shape, -1)
        whole, width = places.shape[1] // 4 * 4, places.shape[1]
        for column in range(whole, width) if in_assembly else ():
            is_paired = column < whole + (width - whole) // 2 * 2
            order = (terms[1::2], terms[::2]) if is_paired else (terms[2::3], (terms[::3], terms[1::3]))
            read = taps[_MISREAD_TAPS] if column == misread_column(window, width) else taps
            result[:, column] = filters.gather(x, places[:, column], read, 0, bias, order)[0]
        return result

    return slide


def misread_column(window: Window, width: int) -> int | None:
    """The column of an output that ncnn's 3x3 depthwise kernel of stride 2 gets wrong, on eight channels.

    It takes four columns at a time. For two that are left over, it loads two pixels from the wrong row.
    """
    return width // 4 * 4 + 1 if _square(window) == (3, 2) and width % 4 >= 2 else None


def deconvolution(setup: Setup) -> Kernel | None:
    """Deconvolution and DeconvolutionDepthWise. Each input pixel's products are added into the output."""
    layer, window = setup.layer, Window.of_convolution(setup.layer)
    outputs, groups, taps = layer.integer(0), layer.integer(7, 1), prod(window.size)
    weights, bias = setup.weights[0].reshape(groups, outputs // groups, -1, taps), _bias(setup)
    inputs = weights.shape[2]
    is_depthwise = layer.type == "DeconvolutionDepthWise" and (inputs, outputs) == (1, groups)
    if is_depthwise and setup.packing(outputs) == 1:
        return None
    filters = Filters(weights.transpose(0, 3, 1, 2).reshape(groups, -1, inputs))
    factors = half.rounded(weights.reshape(outputs, -1).T)
    extra = layer.integer(19, layer.integer(18)), layer.integer(18)
    wanted = layer.integer(21, layer.integer(20)), layer.integer(20)

    def run(blob: Array) -> Array:
        x = np.ascontiguousarray(blob.transpose(1, 2, 0))
        spans = [(x.shape[axis] - 1) * window.stride[axis] + 1 for axis in range(2)]
        lengths = [spans[axis] + window.reach(axis) - 1 + extra[axis] for axis in range(2)]
        result = np.tile(bias, (*lengths, 1))
        if not is_depthwise:
            rows = np.arange(0, x.size, x.shape[2])
            sums = filters.gather(x, rows, np.arange(inputs), inputs, threads=setup.threads)
            products = sums.reshape(groups, *x.shape[:2], taps, -1).transpose(3, 1, 2, 0, 4)
        # The depthwise kernel gathers where the other scatters, so it meets the taps backwards.
        for tap in range(taps)[:: -1 if is_depthwise else 1]:
            starts = np.multiply(divmod(tap, window.size[1]), window.dilation)
            reached = result[tuple(map(slice, starts, starts + spans, window.stride))]
            term = x * factors[tap] if is_depthwise else products[tap].reshape(reached.shape)
            reached[:] = half.add(reached, term)
        kept = []
        for (before, after), length, size in zip(window.pads, lengths, wanted, strict=True):
            if before in (SAME_UPPER, SAME_LOWER):
                before, after = split_evenly(length - size if size else 0, before)
            kept.append(slice(before, length - after))
        return result[tuple(kept)].transpose(2, 0, 1)

    return run


def scalar_outputs(setup: Setup) -> int:
    """How many of a layer's last outputs take its fused activation one value at a time."""
    layer = setup.layer
    outputs, groups = layer.integer(0), layer.integer(7, 1)
    if layer.type == "InnerProduct":
        return outputs if outputs % 4 else 0
    window = Window.of_convolution(layer)
    inputs = layer.integer(6) // max(1, outputs * prod(window.size))
    if "DepthWise" in layer.type and (inputs, outputs) == (1, groups):
        in_vectors = layer.type == "ConvolutionDepthWise" and _square(window) in ((3, 1), (3, 2))
        return 0 if in_vectors or setup.packing(outputs) > 1 else outputs
    each = outputs // groups
    if layer.type.startswith("Deconv") or _algorithm(setup, window, each, inputs) is not _Algorithm.GENERAL:
        return 0
    return outputs if each < 4 else each % 4


def with_dynamic_weights(rule: Rule) -> Rule:
    """Let a convolution take its weights and bias from blobs, where its settings say so."""

    def choose(setup: Setup) -> Kernel | None:
        if setup.weights:
            return rule(setup)

        def run(blob: Array, weights: Array, *bias: Array) -> Array:
            layer, given = setup.layer, (blob, weights, *bias)
            if layer.type.startswith("Deconvolution"):
                by_group = weights.reshape(layer.integer(7, 1), -1, *weights.shape[1:]).swapaxes(1, 2)
                weights = by_group.reshape(-1, *by_group.shape[2:])
            sizes = {"0": len(weights), "1": weights.shape[-1], "11": weights.shape[-2]}
            fixed = replace(layer, settings=layer.settings | {key: str(size) for key, size in sizes.items()})
            kernel = rule(replace(setup, layer=fixed, weights=[weights, *bias]))
            return np.asarray(kernel(blob)) if kernel else setup.in_float32(*given)

        return run

    return choose


def _bias(setup: Setup) -> Array:
    return half.rounded(setup.weights[1].ravel() if setup.weights[1:] else np.zeros(setup.layer.integer(0)))


def _square(window: Window) -> tuple[int, int]:
    """The size and stride of a window that is alike both ways and not dilated, or zeros."""
    is_square = window.dilation == (1, 1) and len(set(window.size)) == len(set(window.stride)) == 1
    return (window.size[0], window.stride[0]) if is_square else (0, 0)


def _by_group(slides: list[Function]) -> Function:
    def slide(x: Array) -> Array:
        parts = map(np.ascontiguousarray, np.split(x, len(slides), axis=2))
        return np.concatenate([each(part) for each, part in zip(slides, parts, strict=True)], axis=2)

    return slide if slides[1:] else slides[0]


def _algorithm(setup: Setup, window: Window, outputs: int, inputs: int) -> _Algorithm:
    """The kernel that ncnn takes for one group."""
    if setup.layer.type == "Convolution1D":
        return _Algorithm.GENERAL
    if setup.flags.winograd and _square(window) == (3, 1) and max(inputs, outputs) >= 16:
        return _Algorithm.WINOGRAD
    kind = (setup.packing(inputs), setup.packing(outputs), *_square(window))
    most_inputs, most_outputs = _TOO_WIDE_FOR_ASSEMBLY.get(kind, (inf, inf))
    suits_assembly = kind in _ASSEMBLY and (inputs < most_inputs or outputs < most_outputs)
    footprint = 4 * inputs * outputs * prod(window.size + window.dilation + window.stride)
    is_large = max(inputs, outputs) > 16 or footprint > _L2_BYTES
    if window.size == (1, 1) or (setup.flags.sgemm and is_large and not suits_assembly):
        return _Algorithm.PRODUCT
    return _Algorithm.ASSEMBLY if kind in _ASSEMBLY else _Algorithm.GENERAL


def _dense(setup: Setup, window: Window, weights: Array, bias: Array) -> Function:
    """One group, from a padded (h, w, inputs) to (h, w, outputs)."""
    outputs, inputs = weights.shape[:2]
    algorithm, packing = _algorithm(setup, window, outputs, inputs), setup.packing(inputs)
    if algorithm is _Algorithm.WINOGRAD:
        return Winograd(weights, bias, setup.threads)
    if algorithm is _Algorithm.GENERAL:
        return _general(window, weights, bias, setup.threads)
    sums = _sums(window, weights, bias, [packing] * (inputs // packing), setup.threads)
    terms, edges = np.arange(weights[0].size), _WHOLE_EDGES
    if algorithm is _Algorithm.ASSEMBLY:
        edges = _ASSEMBLY[packing, setup.packing(outputs), *_square(window)]

    def slide(x: Array) -> Array:
        places = window.places(x)
        result, counts = sums(x, places, terms), edges[places.shape[1] % 4]
        for column, count in enumerate(counts, -len(counts)):
            result[:, column] = sums(x, places[:, column], pairs(interleaved(terms, count)))
        return result

    return slide


def _general(window: Window, weights: Array, bias: Array, threads: int) -> Function:
    """The kernel for any window. It takes the inputs in blocks of 8, 4, 2 and 1, each lane with its own sum."""
    outputs, inputs = weights.shape[:2]
    blocks = [8] * (inputs // 8) + [size for size in (4, 2, 1) if inputs & size]
    lanes = np.concatenate([np.tile(np.arange(size), prod(window.size)) for size in blocks])
    in_vectors = np.repeat(blocks, np.multiply(blocks, prod(window.size))) >= 4
    by_fours = pairs([np.flatnonzero(lanes % 4 == lane) for lane in range(4)])
    vector = across_lanes([np.flatnonzero(in_vectors & (lanes == lane)) for lane in range(8)])
    # Outputs go four at a time. Those that are left over sum across a vector instead.
    whole = outputs - outputs % 4
    shares = [(slice(whole), by_fours), (slice(whole, None), (np.flatnonzero(~in_vectors), vector))]
    parts = [
        (_sums(window, weights[at], bias[at], blocks, threads), order)
        for at, order in shares
        if bias[at].size
    ]
    return lambda x: np.concatenate([sums(x, window.places(x), order) for sums, order in parts], axis=2)


def _sums(
    window: Window, weights: Array, bias: Array, blocks: list[int], threads: int
) -> Callable[[Array, Array, Order], Array]:
    """Sums whose terms go block by block of inputs, then over the window, then through the block."""
    size = prod(window.size)
    block = np.repeat(np.arange(len(blocks)), blocks)
    by_block = np.argsort(np.add.outer(block * size, np.arange(size)), axis=None, kind="stable")
    channels, pixels = np.divmod(by_block, size)
    filters = Filters(weights.reshape(1, len(weights), -1).take(by_block, axis=2))

    def sums(x: Array, places: Array, order: Order) -> Array:
        taps = window.taps(x)[pixels] + channels
        return filters.gather(x, places.ravel(), taps, 0, bias, order, threads).reshape(*places.shape, -1)

    return sums
