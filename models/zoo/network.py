"""The layers that the built-in networks are made of."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from npubench.models.builder import GraphBuilder, Operand
from npubench.models.graph import Graph, Node
from npubench.models.zoo.weights import Weights


class Network:
    """Builds NCHW graphs with the operators and the style of names that PyTorch's exporter writes."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.channels: dict[str, int] = {}
        self._builder = GraphBuilder()
        self._scopes: list[str] = []
        self._uses: Counter[str] = Counter()

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        self._scopes.append(name)
        yield
        self._scopes.pop()

    def path(self, name: str) -> str:
        return ".".join([*self._scopes, name])

    def input(self, name: str, shape: Sequence[int]) -> str:
        self.channels[name] = shape[1]
        return self._builder.input(name, shape)

    def op(self, op: str, *operands: Operand, channels: int = 0, output: str = "", **attributes: Any) -> str:
        """Append a node, which keeps its first tensor's number of channels unless told otherwise."""
        name = self._node_name(op)
        output = self._builder.add(
            op, *operands, name=name, output=output or f"{name}_output_0", **attributes
        )
        self.channels[output] = channels or self.channels[next(x for x in operands if isinstance(x, str))]
        return output

    def conv(
        self,
        x: str,
        name: str,
        channels: int,
        kernel: int = 1,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        norm: str | None = None,
        bias: bool = True,
        gain: float = 1.0,
    ) -> str:
        shape = (channels, self.channels[x] // groups, kernel, kernel)
        parameters = self._parameters(name, shape, norm, gain)
        with self.scope(name):
            return self.op(
                "Conv",
                x,
                *parameters[: 2 if bias else 1],
                channels=channels,
                dilations=[dilation] * 2,
                group=groups,
                kernel_shape=[kernel] * 2,
                pads=[dilation * ((kernel - 1) // 2)] * 4,
                strides=[stride] * 2,
            )

    def classify(self, x: str, name: str, classes: int) -> str:
        flat = self.op("Flatten", x, axis=1)
        parameters = self._parameters(name, (classes, self.channels[x]), None, 1.0)
        with self.scope(name):
            return self.op("Gemm", flat, *parameters, channels=classes, output="logits", transB=1)

    def relu(self, x: str) -> str:
        return self.op("Relu", x)

    def clip(self, x: str, high: float, output: str = "") -> str:
        return self.op("Clip", x, np.float32(0), np.float32(high), output=output)

    def concat(self, *parts: str) -> str:
        return self.op("Concat", *parts, channels=sum(self.channels[part] for part in parts), axis=1)

    def split(self, x: str, first: int) -> tuple[str, str]:
        name = self._node_name("Split")
        head, tail = f"{name}_output_0", f"{name}_output_1"
        self.channels |= {head: first, tail: self.channels[x] - first}
        sizes = self._builder.constant(np.array([first, self.channels[tail]], np.int64))
        self._builder.graph.nodes.append(Node(name, "Split", [x, sizes], [head, tail], {"axis": 1}))
        return head, tail

    def finish(self, *outputs: str) -> Graph:
        return self._builder.finish(outputs)

    def _parameters(self, name: str, shape: tuple[int, ...], norm: str | None, gain: float) -> list[str]:
        path = self.path(name)
        kernel, bias = self.weights.linear(path, shape, norm and self.path(norm), gain)
        return [
            self._builder.constant(kernel, f"{path}.weight"),
            self._builder.constant(bias, f"{path}.bias"),
        ]

    def _node_name(self, op: str) -> str:
        stem = "/".join(["", *self._scopes, op])
        self._uses[stem] += 1
        return stem if self._uses[stem] == 1 else f"{stem}_{self._uses[stem] - 1}"
