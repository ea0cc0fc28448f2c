"""How fp16 treats each operator. One that is in no table computes in fp32 and has its result rounded."""

from npubench.models.graph import Node


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: These run on the matrix unit.
CUBE = _names("Conv ConvTranspose Gemm MatMul Einsum LSTM GRU RNN")

#: These join the convolution or matrix product before them. None can shrink a value that overflowed into one
#: that saturation would not have given, so fusing them hides no damage.
FUSED_ACTIVATIONS = _names("Relu Clip Sigmoid HardSigmoid Tanh HardSwish")

#: Every value of the result is one of the operands' values, its negative, or zero.
SELECTING = _names("""
    Abs Clip Compress Concat DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND GlobalMaxPool
    Identity Max MaxPool Min Neg Pad Relu Reshape ReverseSequence Slice SpaceToDepth Split Squeeze Tile TopK
    Transpose Trilu Unsqueeze Where
""")

#: The result lies in -1..1.
SQUASHING = _names("Sigmoid HardSigmoid Tanh Softmax Erf Sin Cos Softsign Sign")

#: The result is a weighted mean of the first operand.
AVERAGING = _names("AveragePool GlobalAveragePool ReduceMean")

#: Finite fp16 operands never give NaN.
NAN_FREE = (
    CUBE
    | SELECTING
    | SQUASHING
    | AVERAGING
    | _names("""
        Add Sub Mul Sum Mean HardSwish LeakyRelu PRelu Elu Selu Gelu Exp Softplus Floor Ceil Round Resize
        ReduceSum ReduceMax ReduceMin ReduceL2 CumSum LogSoftmax InstanceNormalization
    """)
)

#: Float operands that are settings and not data, by position. They keep their exact values.
SETTINGS = {
    "Resize": (1, 2),
    "Dropout": (1,),
    "OneHot": (0, 1),
    "Range": (0, 1, 2),
    "NonMaxSuppression": (3, 4),
    "QuantizeLinear": (1,),
    "DequantizeLinear": (1,),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
}

#: Mixed precision leaves these in fp32.
MIXED_BLACK_LIST = _names("""
    Exp Log Pow Sqrt Reciprocal Softmax LogSoftmax Softplus ReduceSum ReduceMean ReduceProd ReduceL2
    ReduceSumSquare ReduceLogSumExp CumSum LayerNormalization InstanceNormalization GroupNormalization
""")

#: CANN's names for operator types, which `--keep_dtype` and `--modify_mixlist` files use.
CANN_TYPES = {
    "Conv2D": "Conv",
    "Conv3D": "Conv",
    "DepthwiseConv2D": "Conv",
    "Conv2DTranspose": "ConvTranspose",
    "MatMulV2": "Gemm",
    "BatchMatMul": "MatMul",
    "BatchMatMulV2": "MatMul",
    "SoftmaxV2": "Softmax",
    "LogSoftmaxV2": "LogSoftmax",
    "RealDiv": "Div",
    "LayerNorm": "LayerNormalization",
    "InstanceNorm": "InstanceNormalization",
    "BatchNorm": "BatchNormalization",
    "ReduceMeanD": "ReduceMean",
    "ReduceSumD": "ReduceSum",
    "AvgPoolV2": "AveragePool",
    "MaxPoolV3": "MaxPool",
}


def selects(node: Node) -> bool:
    """The node gives fp16 values from fp16 values, so its result needs no rounding."""
    if node.op == "Resize":
        nearest: bool = node.attributes.get("mode", "nearest") == "nearest"
        return nearest and not node.attributes.get("extrapolation_value")
    # A Dropout with its third operand may be in training mode, which scales.
    return node.op in SELECTING and not (node.op == "Dropout" and node.input(2))
