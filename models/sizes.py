"""Refusing a model that would fill the memory, before anything is computed.

A file of a few bytes can describe a tensor of any size, so its own size says nothing.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache

import onnx

from npubench.errors import InputError
from npubench.models import limits
from npubench.models.executor import REFUSALS, Executor
from npubench.models.graph import Graph, Node, Tensors
from npubench.models.inputs import show_shape
from npubench.models.serde import bodies, infer_specs, read_body
from npubench.models.tidying import lift_constants

_LONGEST_TRIAL_SECONDS = 10


def check_inlined_nodes(model: onnx.ModelProto) -> None:
    """Functions that call each other twice double the nodes at each level."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    @cache
    def in_function(key: tuple[str, str, str]) -> int:
        return sum(map(in_node, functions[key].node)) if key in functions else 1

    def in_node(node: onnx.NodeProto) -> int:
        inner = (each for attribute in node.attribute for each in attribute.g.node)
        return in_function((node.domain, node.op_type, node.overload)) + sum(map(in_node, inner))

    if (count := sum(map(in_node, model.graph.node))) > limits.NODES:
        raise InputError(
            f"The model has {count:,} nodes with its functions and subgraphs, over the limit of "
            f"{limits.NODES:,}."
        )


def constant_bytes(graph: Graph) -> int:
    """The size of a graph's constants."""
    return sum(value.nbytes for value in graph.constants.values())


def peak_bytes(graph: Graph) -> int:
    """The most that a run in the nodes' order holds at once, of the tensors that have a spec."""
    return max((held for _, held in _held_bytes(graph)), default=0)


def check_constants(size: int, limit: int) -> None:
    """Refuse constants of more than `limit` bytes."""
    if size > limit:
        raise InputError(
            f"The model's nodes make at least {size / 1e9:,.2f} GB of constants, over the limit of "
            f"{limit / 1e9:.2f} GB for a file of this size. Check the shapes that its ConstantOfShape, "
            "Expand, Tile and Range nodes are given."
        )


def check_tensors(graph: Graph) -> None:
    """Of those with a spec, in subgraphs too."""
    _check_held(graph)
    outputs = [graph.specs[name] for name in graph.outputs if name in graph.specs]
    if (count := sum(spec.size for spec in outputs)) > limits.SAMPLE_VALUES:
        largest = max(outputs, key=lambda spec: spec.size)
        raise InputError(
            f"The model's outputs hold {count:,} values, over the limit of {limits.SAMPLE_VALUES:,} for one "
            f"sample. The largest is {largest.name!r}, at {show_shape(largest.shape)}."
        )


def check_by_running(graph: Graph, feeds: Tensors) -> None:
    """For the sizes that only a run shows. Made-up `feeds` may be refused for other reasons, which pass."""
    with suppress(TimeoutError, *REFUSALS):
        Executor(graph, optimise=False, capped=True).run_within(_LONGEST_TRIAL_SECONDS, feeds)


def run_while_loading(graph: Graph, feeds: Tensors, in_order: bool = False, capped: bool = False) -> Tensors:
    """Run a graph once as it is written, and refuse a Loop that does not end."""
    executor = Executor(graph, optimise=False, in_order=in_order, capped=capped)
    if not (loops := [node.name for node in graph.nodes if node.op == "Loop"]):
        return executor.run(feeds)
    try:
        return executor.run_within(limits.LOOP_SECONDS, feeds)
    except TimeoutError:
        raise InputError(
            f"The model does not end within the limit of {limits.LOOP_SECONDS:g} s. Check the trip count and "
            f"the condition of its Loop {loops[0]!r}."
        ) from None


def has_unknown_sizes(graph: Graph) -> bool:
    """Whether only a run shows the size of some of a graph's tensors."""
    return any(bodies(node) or not graph.specs.keys() >= set(node.outputs) - {""} for node in graph.nodes)


def _check_held(graph: Graph) -> None:
    for node, held in _held_bytes(graph):
        if held > limits.TENSOR_BYTES:
            shapes = " and ".join(show_shape(graph.specs[x].shape) for x in node.outputs if x in graph.specs)
            raise InputError(
                f"The model holds {held / 1e9:,.1f} GB of tensors at node {node.name!r} ({node.op}"
                f"{shapes and ', '}{shapes}), over the limit of {limits.TENSOR_BYTES / 1e9:g} GB at once. "
                "Check that node's shapes, or choose a smaller --shape."
            )
        for proto in bodies(node).values():
            _check_held(_with_specs(read_body(proto, graph.opset), node, graph))


def _held_bytes(graph: Graph) -> Iterator[tuple[Node, int]]:
    """Each node, with the bytes of the inputs and of the results that are needed while it runs."""
    sizes = {name: spec.nbytes for name, spec in graph.specs.items()}
    last_use = {name: node for node in graph.nodes for name in (*node.outputs, *node.reads)}
    kept = {*graph.inputs, *graph.outputs, *graph.constants}
    held = sum(sizes.get(name, 0) for name in graph.inputs)
    for node in graph.nodes:
        held += sum(sizes.get(name, 0) for name in node.outputs)
        yield node, held
        done = (name for name in {*node.outputs, *node.reads} if last_use[name] is node and name not in kept)
        held -= sum(sizes.get(name, 0) for name in done)


def _with_specs(body: Graph, node: Node, outer: Graph) -> Graph:
    """The body with the shapes that follow from its declared inputs and from what it captures."""
    lift_constants(body)
    constants = {name: outer.constants[name] for name in node.captures if name in outer.constants}
    captured = {x: outer.specs[x] for x in node.captures if x in outer.specs and x not in constants}
    specs = body.specs | captured
    known = replace(
        body,
        inputs=[name for name in (*body.inputs, *captured) if name in specs],
        constants=constants | body.constants,
        specs=specs,
        domains=outer.domains,
    )
    return infer_specs(known)
