"""What each operator asks of an NPU. One that is in no table is not modelled."""


def each(value: int, names: str) -> dict[str, int]:
    """A table with one value for each of the words in `names`."""
    return dict.fromkeys(names.split(), value)


#: Vector instructions for each element, counted from the formula, with 4 for a transcendental function.
ELEMENTWISE = {
    **each(0, "Identity Dropout"),
    **each(1, "Abs Add And Cast Ceil Equal Floor Greater GreaterOrEqual Less LessOrEqual Max Min Mul Neg"),
    **each(1, "Not Or Relu Round Sign Square Sub Sum Where Xor"),
    **each(2, "BatchNormalization Clip DequantizeLinear LeakyRelu Mean PRelu QuantizeLinear"),
    **each(4, "Cos Div Erf Exp HardSigmoid Log Mod Pow Reciprocal Sigmoid Sin Softsign Sqrt Tanh"),
    **each(5, "HardSwish SiLU Swish"),
    **each(8, "Celu Elu Gelu Selu Softplus"),
    **each(13, "Mish"),
}

#: The same for operators that look at several elements, for each element that they read.
REDUCING = {
    **each(1, "ArgMax ArgMin CumSum GlobalAveragePool GlobalMaxPool ReduceMax ReduceMean ReduceMin"),
    **each(1, "ReduceProd ReduceSum"),
    **each(2, "ReduceL1 ReduceL2 ReduceSumSquare"),
    **each(6, "GroupNormalization InstanceNormalization LayerNormalization LpNormalization"),
    **each(6, "RMSNormalization"),
    **each(8, "LogSoftmax LRN Softmax"),
}

#: These hold most of a model's time, so an estimate cannot leave one out.
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "GRU", "LSTM", "MatMul", "RNN"})

POOLING = frozenset({"AveragePool", "LpPool", "MaxPool"})

#: These copy whole blocks of channels, unless they cut through one.
COPYING = frozenset({"Concat", "Pad", "Slice", "Split"})

#: These keep the order of the elements.
RESHAPING = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})

#: These need the tensor in plain order.
REORDERING = frozenset({"DepthToSpace", "Expand", "Gather", "SpaceToDepth", "Tile", "Transpose"})

#: A timing of one member speaks for the others.
ALIKE = (frozenset(ELEMENTWISE), POOLING, COPYING, RESHAPING, frozenset({"GlobalAveragePool", "ReduceMean"}))
