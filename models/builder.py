"""Writing a graph node by node."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper

from npubench.models.graph import Array, Graph, Node, TensorSpec

# A tensor's name, or a value that becomes a constant.
Operand = str | Array | np.generic

_AXES_BECAME_AN_INPUT = {"ReduceSum": 13}
_MOST_SHARED_VALUES = 4096


def element_type(dtype: DTypeLike) -> int:
    """ONNX's number for it."""
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class GraphBuilder:
    """Generated names avoid `reserved`, so that nodes copied from another graph can keep theirs.

    With `sharing`, equal small constants are stored once. ONNX Runtime's time to load a graph grows faster
    than the number of its constants.
    """

    def __init__(self, opset: int = 13, reserved: Iterable[str] = (), sharing: bool = False) -> None:
        self.graph = Graph(nodes=[], inputs=[], outputs=[], constants={}, specs={}, opset=opset)
        self._reserved = set(reserved)
        self._serial = count()
        self._shared: dict[Hashable, str] | None = {} if sharing else None

    def fresh(self, stem: str) -> str:
        while (name := f"{stem}_{next(self._serial)}") in self._reserved:
            pass
        return name

    def input(self, name: str, shape: Sequence[int], dtype: DTypeLike = np.float32) -> str:
        self.graph.inputs.append(name)
        self.graph.specs[name] = TensorSpec(name, tuple(shape), np.dtype(dtype))
        return name

    def constant(self, value: Array | np.generic, name: str | None = None) -> str:
        array = np.asarray(value)
        if name is None:
            name = self.fresh("constant")
            if self._shared is not None and array.size <= _MOST_SHARED_VALUES:
                name = self._shared.setdefault((array.dtype, array.shape, array.tobytes()), name)
        self.graph.constants[name] = array
        return name

    def add(
        self,
        op: str,
        *operands: Operand,
        name: str | None = None,
        output: str | None = None,
        domain: str = "",
        **attributes: Any,
    ) -> str:
        """Append a node with one output, and return that output's name."""
        name = name or self.fresh(op)
        output = output or self.fresh(op.lower())
        self.graph.nodes.append(Node(name, op, self._names(operands), [output], attributes, domain))
        return output

    def copy(
        self, node: Node, operands: Sequence[Operand], outputs: Sequence[str] | None = None
    ) -> list[str]:
        """Append `node` again, reading `operands`. Its outputs get new names unless given."""
        if outputs is None:
            outputs = [name and self.fresh(node.op.lower()) for name in node.outputs]
        self.graph.nodes.append(
            replace(node, name=self.fresh(node.op), inputs=self._names(operands), outputs=list(outputs))
        )
        return list(outputs)

    def cast(self, operand: Operand, dtype: DTypeLike) -> str:
        return self.add("Cast", operand, to=element_type(dtype))

    def reshape(self, operand: Operand, shape: Sequence[int]) -> str:
        return self.add("Reshape", operand, np.array(shape, np.int64))

    def reduce(self, op: str, operand: Operand, axes: Sequence[int], keepdims: bool = True) -> str:
        if self.graph.opset >= _AXES_BECAME_AN_INPUT.get(op, 18):
            return self.add(op, operand, np.array(axes, np.int64), keepdims=int(keepdims))
        return self.add(op, operand, axes=list(axes), keepdims=int(keepdims))

    def finish(self, outputs: Iterable[str]) -> Graph:
        """The nodes that `outputs` need. `serde.infer_specs` adds the shapes, where they are wanted."""
        return self.graph.subgraph(outputs)

    def _names(self, operands: Iterable[Operand]) -> list[str]:
        return [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
