"""What each of ncnn's layer types asks of a processor. One that is in no table is not modelled."""

from npubench.quant.cost.operators import each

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
