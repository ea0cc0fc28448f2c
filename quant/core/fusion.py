"""Grouping nodes into the layers that an NPU runs as one kernel."""

from collections.abc import Callable
from dataclasses import dataclass

from npubench.models.graph import Graph, Node


@dataclass
class FusedGroup:
    """A chain of nodes whose inner tensors are never stored, and so never rounded or tapped."""

    nodes: list[Node]

    @property
    def head(self) -> Node:
        """The first node."""
        return self.nodes[0]

    @property
    def name(self) -> str:
        """The first node's name."""
        return self.head.name

    @property
    def inputs(self) -> list[str]:
        """The tensors read from outside."""
        inner = {name for node in self.nodes for name in node.outputs}
        return list(dict.fromkeys(name for node in self.nodes for name in node.reads if name not in inner))

    @property
    def outputs(self) -> list[str]:
        """The last node's outputs."""
        return [name for name in self.nodes[-1].outputs if name]


def fuse(graph: Graph, absorbs: Callable[[FusedGroup, Node], bool]) -> list[FusedGroup]:
    """Layers in execution order. `absorbs` is asked about each node that alone reads a layer's output."""
    consumers = graph.consumers()
    open_ends: dict[str, FusedGroup] = {}
    ends: list[tuple[FusedGroup, Node]] = []
    for node in graph.nodes:
        candidates = (open_ends[name] for name in node.inputs if name in open_ends)
        layer = next((layer for layer in candidates if absorbs(layer, node)), None) or FusedGroup([])
        layer.nodes.append(node)
        ends.append((layer, node))
        output, *others = node.outputs
        if not others and len(consumers[output]) == 1 and output not in graph.outputs:
            open_ends[output] = layer
    # A layer runs where its last node stood, when all that it reads is ready.
    return [layer for layer, node in ends if node is layer.nodes[-1]]
