"""Which of ncnn's layers work in fp16 on Arm, and the rule that simulates each."""

from npubench.quant.targets.ncnn.param import NcnnLayer
from npubench.quant.targets.ncnn_arm import (
    convolution,
    elementwise,
    movement,
    normalization,
    products,
    resampling,
)
from npubench.quant.targets.ncnn_arm.kernel import ArmRule
from npubench.quant.targets.ncnn_arm.recurrent import recurrent

_ACTIVATIONS = ("ELU", "Erf", "GELU", "HardSigmoid", "HardSwish", "Mish", "SELU", "Sigmoid", "Swish", "TanH")

PRODUCTS: dict[str, ArmRule] = {
    "Gemm": products.gemm,
    "MatMul": products.matmul,
    "MultiHeadAttention": products.multi_head_attention,
    "SDPA": products.scaled_dot_product_attention,
}
#: These do the same with fp16 arithmetic on or off, or look at that flag themselves.
WITH_FP16_STORAGE: dict[str, ArmRule] = {
    **dict.fromkeys(["Clip", "ReLU", "UnaryOp"], elementwise.activation),
    "BinaryOp": elementwise.binary_op,
    "Concat": movement.concat,
    "Slice": movement.slice_,
    "InstanceNorm": normalization.instance_norm,
    "Pooling": resampling.pooling,
    "Softmax": normalization.softmax,
    **PRODUCTS,
}
#: These end in an activation of their own.
FUSING: dict[str, ArmRule] = {
    **dict.fromkeys(
        ["Convolution", "Convolution1D", "ConvolutionDepthWise"],
        convolution.with_dynamic_weights(convolution.convolution),
    ),
    **dict.fromkeys(
        ["Deconvolution", "DeconvolutionDepthWise"],
        convolution.with_dynamic_weights(convolution.deconvolution),
    ),
    "InnerProduct": products.inner_product,
}
#: Without fp16 arithmetic, these compute in float32.
WITH_FP16_ARITHMETIC: dict[str, ArmRule] = {
    **FUSING,
    **dict.fromkeys(_ACTIVATIONS, elementwise.activation),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], recurrent),
    "BatchNorm": normalization.batch_norm,
    "Eltwise": elementwise.eltwise,
    "Interp": resampling.interp,
    "PReLU": elementwise.prelu,
    "RotaryEmbed": elementwise.rotary_embedding,
}
_MOVING = (
    "Crop",
    "Flatten",
    "Noop",
    "Padding",
    "PixelShuffle",
    "Reshape",
    "ShuffleChannel",
)
#: Their blobs are neither float32 nor fp16, or are as they choose.
NOT_SIMULATED = frozenset({"Cast", "Dequantize", "Packing", "Quantize", "Requantize"})

#: The types whose blobs are in fp16 on an Armv8.2 CPU, and in bf16 on any. The others work in float32.
ARMV8_2 = frozenset(
    {*WITH_FP16_STORAGE, *WITH_FP16_ARITHMETIC, *_MOVING, "Split", "GroupNorm", "LayerNorm", "RMSNorm"}
)
#: The same on an older CPU, such as the Cortex-A72, which has no fp16 arithmetic.
ARMV8_0 = frozenset({"Gemm"})


def stores_16_bits(layer: NcnnLayer, types: frozenset[str]) -> bool:
    """Whether a layer's blobs are in 16 bits, where those of `types` can be."""
    is_adaptive_pooling = layer.type == "Pooling" and layer.integer(7)
    return layer.type in types and not is_adaptive_pooling
