"""The work of each layer of a .param, on any processor. A type that is in no table is not modelled."""

from collections.abc import Mapping
from math import isqrt, prod
from typing import Literal, NamedTuple

from npubench.quant.cost.layers import each
from npubench.quant.targets.ncnn.masks import mask_of
from npubench.quant.targets.ncnn.param import NcnnLayer

#: Each blob's batch, and then its own axes, outermost first. A blob that is empty or unknown is left out.
Shapes = Mapping[str, tuple[int, ...]]

# The settings that say that a layer's weights are an input.
_DYNAMIC_WEIGHT = {"Convolution": 19, "Deconvolution": 28}

#: These only name a blob.
FREE = frozenset({"Input", "MemoryData", "Noop", "Split"})

CONVOLUTIONS = frozenset(
    f"{kind}{grouped}{axes}"
    for kind in ("Convolution", "Deconvolution")
    for grouped in ("", "DepthWise")
    for axes in ("", "1D", "3D")
)

#: The gates of each recurrent layer.
RECURRENT = {"GRU": 3, "LSTM": 4, "RNN": 1}

#: Vector instructions for each element, counted from the formula.
ELEMENTWISE = {
    **each(1, "AbsVal Bias BinaryOp Cast Dropout Eltwise ReLU UnaryOp"),
    **each(2, "BatchNorm Clip Dequantize ELU PReLU Quantize Requantize Scale SELU Sigmoid Swish TanH"),
    **each(4, "Erf GELU HardSigmoid HardSwish Mish"),
}
COPYING = each(1, "Concat Crop Flatten Packing Padding PixelShuffle Reshape ShuffleChannel Slice")
NORMALISING = each(6, "GroupNorm InstanceNorm LayerNorm LRN RMSNorm Softmax")

#: Exponentials, logarithms and the like for each element.
MATH = {**each(1, "ELU Erf GELU SELU Sigmoid Softmax Swish TanH"), **each(2, "LRN Mish")}
#: The `op_type` values that are such functions.
MATH_OPERATIONS = {"BinaryOp": {6, 9, 10, 11}, "UnaryOp": {*range(7, 15), 16, 17}}
#: The layer that each `activation_type` stands for.
ACTIVATIONS = {1: "ReLU", 2: "PReLU", 3: "Clip", 4: "Sigmoid", 5: "Mish", 6: "HardSwish"}

#: These have no Arm kernel, and go through plain float32 loops. Steps for each element.
SCALAR = {
    **each(1, "CopyTo CumulativeSum DeepCopy ExpandDims Flip Permute PriorBox Reduction Reorg Squeeze Tile"),
    **each(1, "DetectionOutput Embed Shrink Threshold YoloDetectionOutput Yolov3DetectionOutput"),
    **each(2, "Normalize Pooling1D Pooling3D"),
    **each(8, "BNLL CELU Exp GLU Log Power Softplus"),
}
#: The convolutions that have one.
ARM_CONVOLUTIONS = frozenset(
    {"Convolution", "Convolution1D", "ConvolutionDepthWise", "Deconvolution", "DeconvolutionDepthWise"}
)

#: The types with a Vulkan version.
VULKAN = (
    FREE
    | ARM_CONVOLUTIONS
    | (ELEMENTWISE.keys() - {"Bias"})
    | COPYING.keys()
    | NORMALISING.keys()
    | {"CELU", "DeepCopy", "Gemm", "InnerProduct", "Interp", "MultiHeadAttention", "Normalize", "Permute"}
    | {"Pooling", "PriorBox", "Reduction", "Reorg", "RotaryEmbed", "SDPA", "Shrink", "Softplus"}
    | {"Tile", "Unfold"}
)

#: A timing of one member speaks for the others.
ALIKE = (frozenset(ELEMENTWISE), frozenset(COPYING))


class NcnnWork(NamedTuple):
    """What one ncnn layer does, on any processor.

    `kernel` does the `macs`. Each of its results sums `channels` x `taps` terms, and each of its `groups` has
    `filters`. `height` and `width` are given where Winograd can do it. The rest count elements.

    `mask` is the layer's feature mask.
    """

    op: str
    kernel: Literal["", "gemm", "depthwise", "dense", "scalar", "unknown"] = ""
    macs: int = 0
    groups: int = 1
    filters: int = 1
    channels: int = 0
    taps: int = 1
    height: int = 0
    width: int = 0
    vector: int = 0
    math: int = 0
    scalar: int = 0
    reads: int = 0
    writes: int = 0
    weights: int = 0
    int8: bool = False
    vulkan: bool = True
    mask: int = 0


def layer_work(layer: NcnnLayer, shapes: Shapes) -> NcnnWork:
    """Count a layer's work from its settings and its blobs' shapes."""
    inputs, outputs = ([shapes.get(blob, (0, 0)) for blob in side] for side in (layer.bottoms, layer.tops))
    work = NcnnWork(
        layer.type,
        reads=sum(map(prod, inputs)),
        writes=sum(map(prod, outputs)),
        int8=layer.is_int8,
        vulkan=layer.type in VULKAN,
        mask=mask_of(layer),
    )
    if not (work.reads and work.writes):
        return work._replace(scalar=work.reads, kernel="" if layer.type in SCALAR else "unknown")
    if layer.type in CONVOLUTIONS:
        return _activated(_convolution(work, layer, inputs, outputs[0]), layer)
    if layer.type == "InnerProduct":
        weights, filters = layer.integer(2), layer.integer(0)
        dense = _product(work, weights * work.writes // filters, filters, weights // filters, weights)
        return _activated(dense._replace(kernel="dense"), layer)
    if layer.type in ("Gemm", "MatMul"):
        return _matrix_product(work, layer, inputs, outputs[0])
    if layer.type in ("MultiHeadAttention", "SDPA"):
        return _attention(work, layer, inputs)
    if layer.type in RECURRENT:
        hidden, steps = layer.integer(0), prod(inputs[0][:-1])
        gates = RECURRENT[layer.type] * hidden * (2 if layer.integer(2) == 2 else 1)
        depth = inputs[0][-1] + hidden
        recurrent = _product(work, steps * gates * depth, gates, depth, gates * depth)
        return recurrent._replace(kernel="dense", math=steps * gates)
    return _without_products(work, layer)


def _product(work: NcnnWork, macs: int, filters: int, channels: int, weights: int) -> NcnnWork:
    return work._replace(kernel="gemm", macs=macs, filters=filters, channels=channels, weights=weights)


def _convolution(
    work: NcnnWork, layer: NcnnLayer, inputs: list[tuple[int, ...]], result: tuple[int, ...]
) -> NcnnWork:
    transposed = layer.type.startswith("Deconvolution")
    dynamic = bool(layer.integer(_DYNAMIC_WEIGHT["Deconvolution" if transposed else "Convolution"]))
    weights = prod(inputs[1]) if dynamic else layer.integer(6)
    groups = layer.integer(7, 1) if "DepthWise" in layer.type else 1
    # A blob with one axis is taken as that many channels.
    channels, filters = max(inputs[0][1] // groups, 1), max(result[1] // groups, 1)
    batch, _, *pixels = inputs[0] if transposed else result
    work = _product(work, weights * batch * prod(pixels), filters, channels, weights)._replace(
        groups=groups,
        taps=max(weights // (groups * channels * filters), 1),
        vulkan=work.vulkan and not dynamic,
    )
    dilated = work.taps > 1 and max(layer.integer(2, 1), layer.integer(12, 1)) > 1
    if layer.type not in ARM_CONVOLUTIONS:
        return work._replace(kernel="scalar")
    if dilated:
        # ncnn's fastest kernels are not for these, so other convolutions do not speak for them.
        work = work._replace(op=f"{layer.type} (dilated)")
    if groups > 1 and channels == filters == 1:
        return work._replace(kernel="depthwise")
    strided = max(layer.integer(3, 1), layer.integer(13, 1)) > 1
    if (
        len(pixels) == 2
        and (layer.integer(1), work.taps) == (3, 9)
        and not (transposed or dilated or strided)
    ):
        return work._replace(height=batch * pixels[0], width=pixels[1])
    return work


def _activated(work: NcnnWork, layer: NcnnLayer) -> NcnnWork:
    function = ACTIVATIONS.get(layer.integer(9), "")
    vector, math = (table.get(function, 0) * work.writes for table in (ELEMENTWISE, MATH))
    return work._replace(vector=vector, math=math)


def _matrix_product(
    work: NcnnWork, layer: NcnnLayer, inputs: list[tuple[int, ...]], result: tuple[int, ...]
) -> NcnnWork:
    if layer.type == "MatMul":
        depth, weights = inputs[0][-1], 0
    elif layer.integer(4) or layer.integer(5):
        depth = layer.integer(9)
        weights = depth * (layer.integer(4) * layer.integer(7) + layer.integer(5) * layer.integer(8))
    else:
        # M x K times K x N, over M x N, whichever of them is transposed.
        depth, weights = isqrt(prod(inputs[0][1:]) * prod(inputs[1][1:]) // prod(result[1:])), 0
    return _product(work, work.writes * depth, result[-1], depth, weights)


def _attention(work: NcnnWork, layer: NcnnLayer, inputs: list[tuple[int, ...]]) -> NcnnWork:
    query = inputs[0]
    if layer.type == "SDPA":
        scores = prod(query[:-1]) * inputs[1][-2]
        work = _product(work, scores * (query[-1] + inputs[2][-1]), query[-2], query[-1], 0)
    else:
        # The last input may be a mask. The keys default to the queries, and the values to the keys.
        given = inputs[: len(inputs) - layer.integer(5)][:3]
        _, key, value = given + given[-1:] * (3 - len(given))
        width, pairs, projected = layer.integer(0), prod(query[:-1]) * key[-2], (query, key, value, query)
        scores, macs = pairs * layer.integer(1, 1), width * (2 * pairs + sum(map(prod, projected)))
        work = _product(work, macs, width, width, width * sum(shape[-1] for shape in projected))
    return work._replace(vector=NORMALISING["Softmax"] * scores, math=scores)


def _without_products(work: NcnnWork, layer: NcnnLayer) -> NcnnWork:
    kind, elements = layer.type, max(work.reads, work.writes)
    if kind in SCALAR:
        return work._replace(scalar=SCALAR[kind] * elements)
    if kind == "Pooling":
        window = layer.integer(1) * layer.integer(11, layer.integer(1))
        return work._replace(vector=max(work.reads, window * work.writes))
    if kind == "Interp":
        # Nearest, bilinear and bicubic: a product and a sum for each neighbour, by rows and then columns.
        return work._replace(vector={2: 6, 3: 14}.get(layer.integer(0), 1) * work.writes)
    if instructions := (ELEMENTWISE | COPYING | NORMALISING).get(kind):
        math = MATH.get(kind, 0) + (kind in MATH_OPERATIONS and layer.integer(0) in MATH_OPERATIONS[kind])
        return work._replace(vector=instructions * work.writes, math=math * work.writes)
    return work._replace(kernel="unknown", scalar=elements)
