"""ONNX nodes restated as the vendor's operators, with their weights taken out of the graph."""

from dataclasses import dataclass, field, replace

import numpy as np

from npubench.models.graph import Array, Graph, Node

LINEAR = frozenset({"Convolution", "ConvTranspose", "FullyConnected"})


@dataclass
class Operator(Node):
    """One layer of the vendor's graph. `source` holds the ONNX nodes that compute the same in float.

    `weight` has the output channel first, and `axis` is where that channel lies in the output. `activation`
    is a fused Relu, Relu6 or LeakyRelu.
    """

    source: list[Node] = field(default_factory=list)
    weight: Array | None = None
    bias: Array | None = None
    axis: int = 1
    activation: Node | None = None

    @property
    def parameters(self) -> tuple[Array, Array]:
        assert self.weight is not None
        assert self.bias is not None
        return self.weight, self.bias

    def weighted(
        self, op: str, weight: Array, bias: Array | None, axis: int, operand: str = ""
    ) -> "Operator":
        weight = weight.astype(np.float32, copy=False)
        bias = np.zeros(1, np.float32) if bias is None else bias.astype(np.float32).reshape(-1)
        bias = np.broadcast_to(bias, len(weight))
        return replace(self, op=op, inputs=[operand or self.inputs[0]], weight=weight, bias=bias, axis=axis)


def canonicalize(node: Node, source: list[Node], graph: Graph) -> Operator:
    """May add constants to `graph`. A node with no counterpart keeps its ONNX operator."""
    operator = Operator(**vars(node), source=source)
    constants = [graph.constants.get(name) for name in node.inputs[1:] if name]
    known = [value for value in constants if value is not None]
    if len(known) < len(constants) or not node.inputs or not graph.specs[node.inputs[0]].is_float:
        return operator
    shape, options = graph.specs[node.inputs[0]].shape, node.attributes
    first, second = (*known, None, None)[:2]
    if node.op in ("HardSigmoid", "LeakyRelu"):
        return replace(operator, attributes=_as_written(options))
    if node.op == "Clip":
        return _clip(operator, graph)
    if first is None:
        return operator
    match node.op:
        case "Conv":
            return operator.weighted("Convolution", first, second, 1)
        case "ConvTranspose":
            groups = first.reshape(options.get("group", 1), -1, *first.shape[1:]).swapaxes(1, 2)
            return operator.weighted(node.op, groups.reshape(-1, *groups.shape[2:]), second, 1)
        case "Gemm" if not options.get("transA") and (second is None or second.shape[:-1] in ((), (1,))):
            weight = (first if options.get("transB") else first.T) * np.float32(options.get("alpha", 1))
            bias = None if second is None else second * np.float32(options.get("beta", 1))
            return operator.weighted("FullyConnected", weight, bias, 1)
        case "MatMul" if first.ndim == 2 and len(shape) >= 2:
            return operator.weighted("FullyConnected", first.T, None, len(shape) - 1)
        case "BatchNormalization" if not options.get("training_mode") and len(node.outputs) == 1:
            gamma, beta, mean, variance = known
            gain = gamma / np.sqrt(variance + np.float32(options.get("epsilon", 1e-5)))
            return operator.weighted("BatchNorm", gain, beta - mean * gain, 1)
        case "InstanceNormalization":
            return operator.weighted("InstanceNorm", first, second, 1)
        case "GroupNormalization" if first.size == shape[1]:
            return operator.weighted("GroupNorm", first.reshape(-1), second, 1)
        case "LayerNormalization" if first.shape == shape[options.get("axis", -1) :] == shape[-1:]:
            single = not any(node.outputs[1:])
            return operator.weighted("LayerNorm", first, second, len(shape) - 1) if single else operator
        case "Div":
            reciprocal = f"{node.name}/reciprocal"
            with np.errstate(divide="ignore"):
                graph.constants[reciprocal] = np.asarray(np.reciprocal(first))
            graph.specs[reciprocal] = replace(graph.specs[node.inputs[1]], name=reciprocal)
            return replace(operator, op="Mul", inputs=[node.inputs[0], reciprocal])
    return operator


def _clip(operator: Operator, graph: Graph) -> Operator:
    largest = float(np.finfo(np.float32).max)
    low, high = (
        graph.constants[name].item() if (name := operator.input(index)) else default
        for index, default in ((1, -largest), (2, largest))
    )
    op = "Clip" if low != 0 else "Relu" if high >= largest else "Relu6" if high == 6 else "Clip"
    return replace(
        operator, op=op, inputs=operator.inputs[:1], attributes=_as_written({"min": low, "max": high})
    )


def _as_written(numbers: dict[str, float]) -> dict[str, float]:
    """The parser hands its graph to the optimizer as text, with six decimals."""
    return {key: round(value, 6) for key, value in numbers.items()}
