"""Groups of ONNX nodes that the vendor's parser reads as one operator."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from math import isclose, pi, sqrt
from typing import Any

from npubench.models.graph import Graph, Node

# A pattern is (operator, *operands). A number is that scalar constant. A string names any tensor, and a name
# used twice is the same tensor. "Scale" is a Mul by the number or a Div by its reciprocal.
Pattern = tuple[Any, ...] | str | float

_GATE = ("Clip", ("Add", "x", 3), 0, 6)
_ERF = ("Add", ("Erf", ("Scale", "x", sqrt(0.5))), 1)
_CUBES = (("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x")))
_TANHS = [
    ("Add", ("Tanh", ("Scale", ("Add", "x", ("Scale", cube, 0.044715)), sqrt(2 / pi))), 1) for cube in _CUBES
]
_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_STANDARDISED = [
    ("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", square), "epsilon")))
    for square in (("Pow", _CENTRED, 2), ("Mul", _CENTRED, _CENTRED))
]
_GROUPED = ("Reshape", ("InstanceNormalization", ("Reshape", "x"), "ones", "zeros"))


def _halved_products(gate: Pattern) -> list[Pattern]:
    return [
        ("Scale", ("Mul", "x", gate), 0.5),
        ("Mul", ("Scale", "x", 0.5), gate),
        ("Mul", "x", ("Scale", gate, 0.5)),
    ]


_PATTERNS: list[tuple[str, dict[str, Any], list[Pattern]]] = [
    ("SiLU", {}, [("Mul", "x", ("Sigmoid", "x"))]),
    ("Square", {}, [("Mul", "x", "x"), ("Pow", "x", 2)]),
    ("Mish", {}, [("Mul", "x", ("Tanh", ("Softplus", "x")))]),
    ("HardSwish", {}, [("Scale", ("Mul", "x", _GATE), 1 / 6), ("Mul", "x", ("Scale", _GATE, 1 / 6))]),
    ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}, [("Scale", _GATE, 1 / 6)]),
    ("Gelu", {}, _halved_products(_ERF)),
    ("Gelu", {"approximate": "tanh"}, [pattern for gate in _TANHS for pattern in _halved_products(gate)]),
    ("LayerNormalization", {}, [("Add", ("Mul", unit, "gamma"), "beta") for unit in _STANDARDISED]),
    ("GroupNormalization", {}, [("Add", ("Mul", _GROUPED, "gamma"), "beta")]),
]


@dataclass(frozen=True)
class _Match:
    tensors: dict[str, str] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()


def recognise(graph: Graph) -> list[tuple[Node, list[Node]]]:
    """Each operator as the vendor sees it, in order, with the nodes that it stands for. It has the last
    one's name."""
    matcher = _Matcher(graph)
    taken: set[str] = set()
    found = []
    # Backwards, so that the longest pattern claims its nodes first.
    for node in reversed(graph.nodes):
        if node.name not in taken:
            operator, source = matcher.ending_at(node) or (node, [node])
            taken.update(member.name for member in source)
            found.append((operator, source))
    return found[::-1]


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._producers = graph.producers()
        self._consumers = graph.consumers()
        self._order = {node.name: index for index, node in enumerate(graph.nodes)}

    def ending_at(self, last: Node) -> tuple[Node, list[Node]] | None:
        for op, attributes, patterns in _PATTERNS:
            for match in chain(*(self._match(each, last.outputs[0], _Match()) for each in patterns)):
                members = {node.name: node for node in match.nodes}
                source = sorted(members.values(), key=lambda node: self._order[node.name])
                inputs = [match.tensors[name] for name in ("x", "gamma", "beta") if name in match.tensors]
                # The cost model also asks about graphs with shapes that depend on the data.
                if any(
                    name not in self._graph.specs for name in (inputs[0], *(x.outputs[0] for x in source))
                ):
                    continue
                if not self._is_sealed(source) or self._shape(inputs[0]) != self._shape(last.outputs[0]):
                    continue
                if op == "GroupNormalization":
                    attributes = {"num_groups": self._groups(match)}
                    if not attributes["num_groups"]:
                        continue
                if op != "LayerNormalization" or self._is_layer_norm(match):
                    return Node(last.name, op, inputs, last.outputs, attributes), source
        return None

    def _shape(self, tensor: str) -> tuple[int, ...]:
        return self._graph.specs[tensor].shape

    def _groups(self, match: _Match) -> int:
        """Of a GroupNorm as torch exports it, or 0 if the match is something else."""
        ones, zeros, gamma, beta = (
            self._graph.constants.get(match.tensors[name]) for name in ("ones", "zeros", "gamma", "beta")
        )
        if ones is None or zeros is None or gamma is None or beta is None:
            return 0
        *_, restore, norm, _ = match.nodes
        shape, (batch, groups, *_) = self._shape(match.tensors["x"]), self._shape(norm.outputs[0])
        if len(shape) < 3 or self._shape(restore.outputs[0]) != shape:
            return 0
        per_channel = (shape[1], *[1] * (len(shape) - 2))
        is_plain = (ones == 1).all() and not zeros.any() and batch == shape[0] and shape[1] % groups == 0
        return groups if is_plain and {gamma.shape, beta.shape} <= {per_channel, (1, *per_channel)} else 0

    def _is_sealed(self, source: list[Node]) -> bool:
        names = {node.name for node in source}
        return all(
            node.outputs[0] not in self._graph.outputs
            and all(reader.name in names for reader in self._consumers[node.outputs[0]])
            for node in source[:-1]
        )

    def _is_layer_norm(self, match: _Match) -> bool:
        constants, shape = self._graph.constants, self._graph.specs[match.tensors["x"]].shape
        means = [node for node in match.nodes if node.op == "ReduceMean"]
        axes = [list(constants.get(node.input(1), node.attributes.get("axes", []))) for node in means]
        return (
            all(axis in ([-1], [len(shape) - 1]) for axis in axes)
            and all(node.attributes.get("keepdims", 1) for node in means)
            and all(match.tensors[name] in constants for name in ("epsilon", "gamma", "beta"))
            and all(constants[match.tensors[name]].shape == shape[-1:] for name in ("gamma", "beta"))
        )

    def _match(self, pattern: Pattern, tensor: str, match: _Match) -> Iterator[_Match]:
        if isinstance(pattern, str):
            if match.tensors.get(pattern, tensor) == tensor:
                yield replace(match, tensors=match.tensors | {pattern: tensor})
        elif not isinstance(pattern, tuple):
            value = self._graph.constants.get(tensor)
            if value is not None and value.size == 1 and isclose(value.item(), pattern, rel_tol=1e-4):
                yield match
        elif pattern[0] == "Scale":
            yield from self._match(("Mul", pattern[1], pattern[2]), tensor, match)
            yield from self._match(("Div", pattern[1], 1 / pattern[2]), tensor, match)
        elif (node := self._producers.get(tensor)) and node.op == pattern[0]:
            match = replace(match, nodes=(*match.nodes, node))
            yield from self._match_all(pattern[1:], node.inputs, match)
            if node.op in ("Add", "Mul"):
                yield from self._match_all(pattern[1:], node.inputs[::-1], match)

    def _match_all(
        self, patterns: tuple[Pattern, ...], tensors: list[str], match: _Match
    ) -> Iterator[_Match]:
        if not patterns:
            yield match
        elif tensors:
            for partial in self._match(patterns[0], tensors[0], match):
                yield from self._match_all(patterns[1:], tensors[1:], partial)
