"""The ONNX files of a conversion."""

from dataclasses import replace
from pathlib import Path

from npubench.backends.ncnn.binding import REWRITTEN, SOURCE
from npubench.models.graph import Graph
from npubench.models.handover import write_onnx
from npubench.models.serde import to_proto
from npubench.models.tidying import name_nodes


def write_rewritten(graph: Graph, folder: Path) -> None:
    """Write the graph that pnnx converts, for the user to keep."""
    named = replace(graph, nodes=[replace(node) for node in graph.nodes])
    name_nodes(named)
    write_onnx(named, folder / REWRITTEN)


def write_source(graph: Graph, folder: Path) -> dict[str, str]:
    """Write `graph` under plain names, since pnnx copies names into formats that cannot hold them all.

    Gives each tensor's new name.
    """
    computed = [name for node in graph.nodes for name in node.outputs if name]
    aliases = {name: f"t{index}" for index, name in enumerate([*graph.inputs, *computed, *graph.constants])}

    def renamed(names: list[str]) -> list[str]:
        return [name and aliases[name] for name in names]

    plain = Graph(
        nodes=[
            replace(node, name=f"n{index}", inputs=renamed(node.inputs), outputs=renamed(node.outputs))
            for index, node in enumerate(graph.nodes)
        ],
        inputs=renamed(graph.inputs),
        outputs=renamed(graph.outputs),
        constants={aliases[name]: value for name, value in graph.constants.items()},
        specs={aliases[name]: spec for name, spec in graph.specs.items() if name in aliases},
        opset=graph.opset,
    )
    (folder / SOURCE).write_bytes(to_proto(plain).SerializeToString())
    return {name: aliases[name] for name in (*graph.inputs, *computed)}
