"""A graph as the kernels that an NPU launches, each with the work that it does on any device.

An operator that is in none of the tables is not modelled.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from npubench.models.graph import Graph, Node
from npubench.quant.core.fusion import FusedGroup, fuse
from npubench.quant.core.patterns import recognise
from npubench.quant.core.work import Product, matrix_product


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


#: Feature maps are stored, and matrices multiplied, in blocks of this many channels.
BLOCK = 16
START, INPUT, OUTPUT = "Start", "Input", "Output"


class Work(NamedTuple):
    """What one kernel does, on any NPU.

    The five fields after `op` are a `Product`, and the others count elements.

    `reordered` elements leave the blocked layout or enter it, and `helpers` are the further kernels that this
    takes.
    """

    op: str
    groups: int = 0
    rows: int = 0
    columns: int = 0
    channels: int = 0
    taps: int = 1
    vector: int = 0
    reads: int = 0
    writes: int = 0
    weights: int = 0
    reordered: int = 0
    helpers: int = 0

    @property
    def macs(self) -> int:
        return self.groups * self.rows * self.columns * self.channels * self.taps


@dataclass(frozen=True)
class Kernel:
    """One launch on an NPU.

    `nodes` are the ONNX nodes that it stands for, and `inputs` leave out the weights. A lookup reads fewer
    weights than it stores. It is `sized` unless the shape of one of its tensors depends on the data.
    """

    name: str
    nodes: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    work: Work
    stored_weights: int = 0
    modelled: bool = True
    sized: bool = True


def kernels(graph: Graph) -> list[Kernel]:
    """A graph's kernels in execution order, from the conversion of the inputs to that of the outputs."""
    return _Describer(graph).kernels()


class _Describer:
    def __init__(self, graph: Graph) -> None:
        self._weights = set(graph.constants)
        nodes = []
        for node in graph.nodes:
            # What loading leaves unfolded, such as quantized weights, a vendor's compiler folds.
            if node.reads and self._weights.issuperset(node.reads):
                self._weights.update(node.outputs)
            else:
                nodes.append(node)
        operators = recognise(replace(graph, nodes=nodes))
        self._sources = {node.name: [each.name for each in source] for node, source in operators}
        self._graph = replace(graph, nodes=[node for node, _ in operators])
        self._products = {node.name: matrix_product(node, graph) for node in self._graph.nodes}

    def kernels(self) -> list[Kernel]:
        graph = self._graph
        return [
            Kernel("(start of the run)", (), (), (), Work(START)),
            *(Kernel(name, (), (), (name,), self._conversion(INPUT, name)) for name in graph.inputs),
            *map(self._kernel, fuse(graph, self._absorbs)),
            *(Kernel(name, (), (name,), (), self._conversion(OUTPUT, name)) for name in graph.outputs),
        ]

    def _absorbs(self, layer: FusedGroup, node: Node) -> bool:
        """Elementwise operators join the matrix product, or the elementwise operator, before them."""
        fuses = layer.head.op in ELEMENTWISE or self._products[layer.name].groups > 0
        grows = self._size(node.outputs[0]) != self._size(layer.outputs[0])
        return fuses and node.op in ELEMENTWISE and not grows

    def _conversion(self, op: str, name: str) -> Work:
        stored = self._stored(name)
        plain = self._size(name)
        reads, writes = (plain, stored) if op == INPUT else (stored, plain)
        return Work(op, reads=reads, writes=writes, reordered=stored * self._is_blocked(name))

    def _kernel(self, layer: FusedGroup) -> Kernel:
        head, product = layer.head, self._products[layer.name]
        inputs = [name for name in layer.inputs if name not in self._weights]
        reads, writes = sum(map(self._stored, inputs)), sum(map(self._stored, layer.outputs))
        weights = sum(self._size(name) for name in layer.inputs if name in self._weights)
        work = Work(head.op, *product, sum(map(self._vector, layer.nodes)), reads, writes, weights)
        if head.op in ("Gather", "Slice"):
            work = work._replace(reads=writes, weights=min(weights, writes))
        if reorders := self._reorders(head):
            blocked = [name for name in (*inputs, *layer.outputs) if self._is_blocked(name)]
            moved = sum(map(self._stored, blocked)) + writes * (head.op not in RESHAPING)
            work = work._replace(reordered=moved, helpers=len(blocked))
        # Each part of an aligned Concat is written straight to its place.
        if head.op in RESHAPING or (head.op == "Concat" and not reorders):
            work = work._replace(reads=0, writes=0, weights=0)
        nodes = tuple(name for node in layer.nodes for name in self._sources[node.name])
        sized = all(name in self._graph.specs for name in (*inputs, *layer.outputs) if name)
        modelled = _is_modelled(head, product)
        return Kernel(layer.name, nodes, tuple(inputs), tuple(layer.outputs), work, weights, modelled, sized)

    def _vector(self, node: Node) -> int:
        written = self._stored(node.outputs[0])
        if node.op in REDUCING:
            return REDUCING[node.op] * self._stored(node.inputs[0])
        if node.op in POOLING:
            return written * int(prod(node.attributes["kernel_shape"]))
        if node.op == "Resize":
            # Four neighbours, each with a product and a sum.
            return written * (1 if node.attributes.get("mode", "nearest") == "nearest" else 8)
        return ELEMENTWISE.get(node.op, 0) * written

    def _reorders(self, node: Node) -> bool:
        if node.op not in COPYING:
            return node.op in REORDERING | RESHAPING
        if node.op == "Pad":
            return bool(node.attributes.get("mode", "constant") != "constant")
        parts = [name for name in (*node.reads, *node.outputs) if self._is_blocked(name)]
        channels = [self._graph.specs[name].shape[1] for name in parts]
        return len(set(channels)) > 1 and any(count % BLOCK for count in channels)

    def _is_blocked(self, name: str) -> bool:
        """A feature map. With one pixel, the blocked order is the plain one."""
        shape = self._graph.specs[name].shape if name in self._graph.specs else ()
        return len(shape) == 4 and shape[2] * shape[3] > 1 and name not in self._weights

    def _size(self, name: str) -> int:
        return self._graph.specs[name].size if name in self._graph.specs else 0

    def _stored(self, name: str) -> int:
        if not self._is_blocked(name):
            return self._size(name)
        batch, channels, height, width = self._graph.specs[name].shape
        return batch * -(-channels // BLOCK) * BLOCK * height * width


def _is_modelled(node: Node, product: Product) -> bool:
    tables = (ELEMENTWISE, REDUCING, POOLING, COPYING, RESHAPING, REORDERING, ("Resize",))
    return product.groups > 0 or any(node.op in table for table in tables)
