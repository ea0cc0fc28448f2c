"""Computing ahead of time whatever does not depend on the inputs' values."""

from dataclasses import replace
from math import prod

import numpy as np
import onnx

from npubench.models.graph import Graph, Node, is_plain
from npubench.models.serde import from_proto, infer_specs, to_proto, without_weights
from npubench.models.sizes import (
    check_constants,
    check_tensors,
    constant_bytes,
    has_unknown_sizes,
    peak_bytes,
    run_while_loading,
)
from npubench.models.tidying import lift_constants, make_range_operands_scalar, remove_pass_throughs

RANDOM_OPS = frozenset(
    {
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
        "Bernoulli",
        "Multinomial",
        "Dropout",
    }
)
# A quantized model's weights stay quantized.
_NEVER_FOLDED = RANDOM_OPS | {"QuantizeLinear", "DequantizeLinear"}
_SEQUENCE_OPS = ("SequenceAt", "ConcatFromSequence")
_SETTLED_BY_SPECS = ("Shape", "Size", "Cast")
# Each quick round reads the whole graph, and may reveal only one more shape. onnxscript needs just one round,
# but importing it takes as long as rounds over this many nodes.
_MOST_NODES_IN_QUICK_ROUNDS = 20_000
_LONGEST_SPECIALISED = 1024


def fold_constants(graph: Graph, most_bytes: int) -> Graph:
    """`graph`, which has its specs, folded; the same object if there was nothing to fold.

    Refuses one whose constants would come to more than `most_bytes`, or whose tensors are too large.
    """
    graph = _evaluate_constant_nodes(graph, most_bytes)
    for _ in range(_MOST_NODES_IN_QUICK_ROUNDS // (len(graph.nodes) + 1)):
        if not any(node.op in _SETTLED_BY_SPECS and _can_be_specialised(node, graph) for node in graph.nodes):
            break
        graph = _evaluate_constant_nodes(_settle_by_specs(graph), most_bytes)
    attempted: set[str] = set()
    # One round is usual. Another follows when a folded node reveals a shape.
    while (
        pending := {node.outputs[0] for node in graph.nodes if _can_be_specialised(node, graph)} - attempted
    ):
        attempted |= pending
        graph = _evaluate_constant_nodes(_specialise(graph), most_bytes)
    return graph


def with_weights(weightless: onnx.ModelProto, original: Graph) -> Graph:
    """Read back a rewritten `without_weights(original)`."""
    graph = from_proto(weightless)
    graph.constants |= {name: original.constants[name] for name in graph.inputs if name in original.constants}
    graph.inputs, graph.specs = original.inputs, original.specs
    lift_constants(graph)
    remove_pass_throughs(graph)
    make_range_operands_scalar(graph)
    return infer_specs(graph.subgraph(graph.outputs))


def is_foldable(node: Node) -> bool:
    """Whether a node with constant inputs may be computed ahead of time."""
    gives_tensors = "Sequence" not in node.op and node.op != "Optional"
    return gives_tensors and node.op not in _NEVER_FOLDED


def _evaluate_constant_nodes(graph: Graph, most_bytes: int) -> Graph:
    """In rounds, so that a tensor's size is checked before it is made wherever its operands tell it."""
    while True:
        check_tensors(graph)
        graph = _without_empty_results(graph)
        known = set(graph.constants)
        constant_nodes, others, waiting = [], [], False
        for node in graph.nodes:
            specs = [graph.specs.get(name) for name in node.outputs if name]
            # ONNX Runtime cannot hand over a float8 or an int4.
            plain = all(is_plain(spec.dtype) for spec in specs if spec)
            ready = known.issuperset(node.reads) and is_foldable(node) and plain
            if ready and (all(specs) or graph.constants.keys() >= set(node.reads)):
                constant_nodes.append(node)
                known.update(node.outputs)
            else:
                others.append(node)
                waiting |= ready
        if not constant_nodes:
            return graph
        read = dict.fromkeys([*graph.outputs, *(name for node in others for name in node.reads)])
        wanted = [name for name in read if name in known and name not in graph.constants]
        rest = replace(graph, nodes=others).subgraph(graph.outputs)
        part = replace(graph, nodes=constant_nodes, inputs=[]).subgraph(wanted)
        check_constants(constant_bytes(rest) + peak_bytes(part), most_bytes)
        capped = has_unknown_sizes(part)
        rest.constants |= run_while_loading(part, {}, in_order=True, capped=capped)
        check_constants(constant_bytes(rest), most_bytes)
        make_range_operands_scalar(rest)
        graph = infer_specs(rest)
        if not waiting:
            check_tensors(graph)
            return graph


def _without_empty_results(graph: Graph) -> Graph:
    """A tensor of no values is a constant. ONNX Runtime's optimiser mistakes the zeros in its shape."""
    empty = {name for name, spec in graph.specs.items() if not spec.size}
    idle = [node for node in graph.nodes if empty.issuperset(node.outputs)] if empty else []
    if not idle:
        return graph
    specs = (graph.specs[name] for node in idle for name in node.outputs)
    constants = graph.constants | {spec.name: np.zeros(spec.shape, spec.dtype) for spec in specs}
    nodes = [node for node in graph.nodes if not empty.issuperset(node.outputs)]
    return replace(graph, nodes=nodes, constants=constants).subgraph(graph.outputs)


def _can_be_specialised(node: Node, graph: Graph) -> bool:
    if node.op in ("Shape", "Size"):
        return node.inputs[0] in graph.specs
    if node.op == "If":
        return node.inputs[0] in graph.constants
    if node.op == "Cast":
        source, result = graph.specs.get(node.inputs[0]), graph.specs.get(node.outputs[0])
        return source is not None and result is not None and source.dtype == result.dtype
    return node.op == "CastLike" or node.op in _SEQUENCE_OPS


def _settle_by_specs(graph: Graph) -> Graph:
    """Known shapes become constants, and a node that changes neither type nor shape goes."""
    nodes, constants = [], dict(graph.constants)
    for node in graph.nodes:
        source = graph.specs.get(node.input(0))
        result = graph.specs.get(node.outputs[0])
        if source and node.op in ("Shape", "Size"):
            shape = source.shape[node.attributes.get("start") : node.attributes.get("end")]
            constants[node.outputs[0]] = np.array(shape if node.op == "Shape" else source.size, np.int64)
        elif (
            source
            and node.op in ("Cast", "Reshape", "Expand")
            and result == replace(source, name=node.outputs[0])
        ):
            nodes.append(Node(node.name, "Identity", node.inputs[:1], node.outputs, {}))
        else:
            nodes.append(replace(node, inputs=list(node.inputs)))
    settled = replace(graph, nodes=nodes, constants=constants)
    remove_pass_throughs(settled)
    make_range_operands_scalar(settled)
    return infer_specs(settled.subgraph(settled.outputs))


def _specialise(graph: Graph) -> Graph:
    """Fold shape arithmetic, and the branches and sequences that it decides."""
    import onnx_ir
    from onnxscript import optimizer

    def should_fold(node: onnx_ir.Node) -> bool:
        # It cannot fold several outputs, and checks no size. ONNX Runtime does the rest afterwards.
        shape = node.outputs[0].shape
        is_short = shape is not None and shape.is_static() and prod(shape.numpy()) <= _LONGEST_SPECIALISED
        return is_short and node.op_type not in _NEVER_FOLDED and len(node.outputs) == 1

    weightless = without_weights(graph)
    proto = to_proto(replace(weightless, specs=graph.specs))
    proto.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(spec.dtype), spec.shape)
        for name, spec in graph.specs.items()
        if name not in weightless.specs and name not in graph.outputs
    )
    model = onnx_ir.from_proto(proto)
    # The folder would rewrite subgraphs too. It gets only those of an If that it can take apart.
    hidden = [
        (node, node.attributes.pop(name))
        for node in list(onnx_ir.traversal.RecursiveGraphIterator(model.graph))
        if node.op_type != "If" or getattr(node.inputs[0], "name", None) not in graph.constants
        for name in [
            name for name, each in node.attributes.items() if each.type == onnx_ir.AttributeType.GRAPH
        ]
    ]
    limits = dict.fromkeys(["input_size_limit", "output_size_limit"], _LONGEST_SPECIALISED)
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=should_fold, **limits)
    for node, attribute in hidden:
        node.attributes[attribute.name] = attribute
    return with_weights(onnx_ir.to_proto(model), graph)
