"""Convolutions in fp16 arithmetic, each with its sums in the order of ncnn's kernel."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from npubench.models.graph import Array
from npubench.quant.targets.ncnn_arm import half
from npubench.quant.targets.ncnn_arm.algorithms import (
    Algorithm,
    accumulators,
    algorithm,
    has_faulty_kernel,
    is_depthwise,
    misread_column,
)
from npubench.quant.targets.ncnn_arm.kernel import ArmRule, Function, Kernel, Setup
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

# The pixel that each tap reads in a `misread_column`.
_MISREAD_TAPS = [0, 1, 2, 3, 4, 2, 6, 7, 2]


def convolution(setup: Setup) -> Kernel | None:
    """Convolution, ConvolutionDepthWise and Convolution1D."""
    layer, window = setup.layer, Window.of_convolution(setup.layer)
    outputs, groups, chosen = layer.integer(0), layer.integer(7, 1), algorithm(layer, setup.flags)
    weights, bias, room = setup.weights[0].reshape(outputs, -1, *window.size), _bias(setup), None
    if chosen is Algorithm.DEPTHWISE_SCALAR:
        return None
    if is_depthwise(layer):
        slide, room = _depthwise(setup, window, weights, bias), padded_to_lanes(outputs)
    else:
        parts = zip(np.split(weights, groups), np.split(bias, groups), strict=True)
        slide = _by_group([_dense(setup, window, *part) for part in parts])
    border = float(half.rounded(layer.number(18)))

    def run(blob: Array) -> Array:
        # A row of samples is an image of height 1, and a vector one of a single pixel.
        image = blob.reshape(len(blob), 1, -1) if blob.ndim < 3 else blob
        result = slide(window.pad(image, border, room)).transpose(2, 0, 1)
        return result if blob.ndim == 3 else result.reshape(outputs, *[-1] * (blob.ndim - 1))

    return run


def deconvolution(setup: Setup) -> Kernel | None:
    """Deconvolution and DeconvolutionDepthWise. Each input pixel's products are added into the output."""
    layer, window = setup.layer, Window.of_convolution(setup.layer)
    outputs, groups, taps = layer.integer(0), layer.integer(7, 1), prod(window.size)
    weights, bias = setup.weights[0].reshape(groups, outputs // groups, -1, taps), _bias(setup)
    inputs = weights.shape[2]
    by_channel = is_depthwise(layer)
    if by_channel and setup.flags.packing(outputs) == 1:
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
        if not by_channel:
            rows = np.arange(0, x.size, x.shape[2])
            sums = filters.gather(x, rows, np.arange(inputs), inputs, threads=setup.threads)
            products = sums.reshape(groups, *x.shape[:2], taps, -1).transpose(3, 1, 2, 0, 4)
        # The depthwise kernel gathers where the other scatters, so it meets the taps backwards.
        for tap in range(taps)[:: -1 if by_channel else 1]:
            starts = np.multiply(divmod(tap, window.size[1]), window.dilation)
            reached = result[tuple(map(slice, starts, starts + spans, window.stride))]
            term = x * factors[tap] if by_channel else products[tap].reshape(reached.shape)
            reached[:] = half.add(reached, term)
        kept = []
        for (before, after), length, size in zip(window.pads, lengths, wanted, strict=True):
            if before in (SAME_UPPER, SAME_LOWER):
                before, after = split_evenly(length - size if size else 0, before)
            kept.append(slice(before, length - after))
        return result[tuple(kept)].transpose(2, 0, 1)

    return run


def with_dynamic_weights(rule: ArmRule) -> ArmRule:
    """Let a convolution take its weights and bias from blobs, where its settings say so."""

    def choose(setup: Setup) -> Kernel | None:
        if setup.weights:
            return rule(setup)

        def run(blob: Array, weights: Array, *bias: Array) -> Array:
            layer, given = setup.layer, (blob, weights, *bias)
            if layer.type.startswith("Deconvolution"):
                by_group = weights.reshape(layer.integer(7, 1), -1, *weights.shape[1:]).swapaxes(1, 2)
                weights = by_group.reshape(-1, *by_group.shape[2:])
            sizes = {"0": len(weights), "1": weights.shape[-1], "11": weights.shape[-2], "6": weights.size}
            fixed = replace(layer, settings=layer.settings | {key: str(size) for key, size in sizes.items()})
            kernel = rule(replace(setup, layer=fixed, weights=[weights, *bias]))
            return np.asarray(kernel(blob)) if kernel else setup.in_float32(*given)

        return run

    return choose


def _bias(setup: Setup) -> Array:
    return half.rounded(setup.weights[1].ravel() if setup.weights[1:] else np.zeros(setup.layer.integer(0)))


def _by_group(slides: list[Function]) -> Function:
    def slide(x: Array) -> Array:
        parts = map(np.ascontiguousarray, np.split(x, len(slides), axis=2))
        return np.concatenate([each(part) for each, part in zip(slides, parts, strict=True)], axis=2)

    return slide if slides[1:] else slides[0]


def _depthwise(setup: Setup, window: Window, weights: Array, bias: Array) -> Function:
    """Each channel's own filter, over a padded image whose channels fill whole vectors."""
    filters = Filters(weights.reshape(1, len(weights), -1), depthwise=True)
    terms, is_faulty = np.arange(filters.terms), has_faulty_kernel(setup.layer, setup.flags)
    splits_edges = algorithm(setup.layer, setup.flags) is Algorithm.DEPTHWISE_ASSEMBLY

    def slide(x: Array) -> Array:
        places, taps = window.places(x), window.taps(x)
        sums = filters.gather(x, places.ravel(), taps, 0, bias, None, setup.threads)
        result, width = sums.reshape(*places.shape, -1), places.shape[1]
        for column in range(width // 4 * 4, width) if splits_edges else ():
            is_paired = column < width // 2 * 2
            order = (terms[1::2], terms[::2]) if is_paired else (terms[2::3], (terms[::3], terms[1::3]))
            read = taps[_MISREAD_TAPS] if is_faulty and column == misread_column(width) else taps
            result[:, column] = filters.gather(x, places[:, column], read, 0, bias, order)[0]
        return result

    return slide


def _dense(setup: Setup, window: Window, weights: Array, bias: Array) -> Function:
    """One group, from a padded (h, w, inputs) to (h, w, outputs)."""
    chosen, inputs = algorithm(setup.layer, setup.flags), weights.shape[1]
    if chosen is Algorithm.WINOGRAD:
        return Winograd(weights, bias, setup.threads)
    if chosen is Algorithm.GENERAL:
        return _general(window, weights, bias, setup.threads)
    packing = setup.flags.packing(inputs)
    sums = _sums(window, weights, bias, [packing] * (inputs // packing), setup.threads)
    terms, (usual, edges) = np.arange(weights[0].size), accumulators(setup.layer, setup.flags)

    def slide(x: Array) -> Array:
        places = window.places(x)
        result, counts = sums(x, places, pairs(interleaved(terms, usual))), edges[places.shape[1] % 4]
        for column, count in enumerate(counts, -len(counts)):
            result[:, column] = sums(x, places[:, column], pairs(interleaved(terms, count)))
        return result

    return slide


def _general(window: Window, weights: Array, bias: Array, threads: int) -> Function:
    """The kernel for any window. It takes the inputs in blocks of 8, 4, 2 and 1, with a sum for each lane."""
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
