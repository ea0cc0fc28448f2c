"""What no ncnn model can do, refused before converting."""

from npubench.backends.ncnn.binding import MOST_AXES
from npubench.errors import UnsupportedError
from npubench.models.graph import Graph


def check_limits(graph: Graph) -> None:
    for node in graph.nodes:
        where = f"Node {node.name!r} ({node.op})"
        if node.op in ("If", "Loop", "Scan"):
            raise UnsupportedError(f"{where} has a subgraph, and ncnn has no control flow.")
        for name in (name for name in node.outputs if name in graph.outputs):
            if name not in graph.specs:
                raise UnsupportedError(f"{where} gives the output {name!r} a shape that depends on the data.")
            if graph.specs[name].dtype != "float32":
                kind = graph.specs[name].dtype
                raise UnsupportedError(
                    f"{where} gives the output {name!r} as {kind}; ncnn gives only float32."
                )
    for name in (*graph.inputs, *graph.outputs):
        spec = graph.specs[name]
        if len(spec.shape) > MOST_AXES or not spec.size:
            raise UnsupportedError(
                f"{name!r} has the shape {spec.shape}; ncnn takes at most {MOST_AXES} axes, none empty."
            )
