"""Computing ahead of time whatever does not depend on the inputs' values."""

from dataclasses import replace

import onnx

from npubench.models import limits
from npubench.models.executor import Executor
from npubench.models.graph import Graph, Node
from npubench.models.serde import from_proto, infer_specs, to_proto, without_weights
from npubench.models.tidying import lift_constants, remove_pass_throughs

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


def fold_constants(graph: Graph) -> Graph:
    """`graph`, which has its specs, folded; the same object if there was nothing to fold."""
    graph = _evaluate_constant_nodes(graph)
    attempted: set[str] = set()
    # One round is usual. Another follows when a folded node reveals a shape.
    while (
        pending := {node.outputs[0] for node in graph.nodes if _can_be_specialised(node, graph)} - attempted
    ):
        attempted |= pending
        graph = _evaluate_constant_nodes(_specialise(graph))
    return graph


def with_weights(weightless: onnx.ModelProto, original: Graph) -> Graph:
    """Read back a rewritten `without_weights(original)`."""
    graph = from_proto(weightless)
    graph.constants |= {name: original.constants[name] for name in graph.inputs if name in original.constants}
    graph.inputs, graph.specs = original.inputs, original.specs
    lift_constants(graph)
    remove_pass_throughs(graph)
    return infer_specs(graph.computing(graph.outputs))


def is_foldable(node: Node) -> bool:
    gives_tensors = "Sequence" not in node.op and node.op != "Optional"
    return gives_tensors and node.op not in _NEVER_FOLDED


def _evaluate_constant_nodes(graph: Graph) -> Graph:
    known = set(graph.constants)
    constant_nodes, others = [], []
    for node in graph.nodes:
        sizes = [graph.specs[name].size for name in node.outputs if name in graph.specs]
        if known.issuperset(node.reads) and is_foldable(node) and sum(sizes) <= limits.FOLDED_VALUES:
            constant_nodes.append(node)
            known.update(node.outputs)
        else:
            others.append(node)
    if not constant_nodes:
        return graph
    read = dict.fromkeys([*graph.outputs, *(name for node in others for name in node.reads)])
    wanted = [name for name in read if name in known and name not in graph.constants]
    part = replace(graph, nodes=constant_nodes, inputs=[]).computing(wanted)
    values = Executor(part, optimise=False).run({})
    return infer_specs(
        replace(graph, nodes=others, constants=graph.constants | values).computing(graph.outputs)
    )


def _can_be_specialised(node: Node, graph: Graph) -> bool:
    if node.op in ("Shape", "Size"):
        return node.inputs[0] in graph.specs
    if node.op == "If":
        return node.inputs[0] in graph.constants
    if node.op == "Cast":
        source, result = graph.specs.get(node.inputs[0]), graph.specs.get(node.outputs[0])
        return source is not None and result is not None and source.dtype == result.dtype
    return node.op == "CastLike" or node.op in _SEQUENCE_OPS


def _specialise(graph: Graph) -> Graph:
    """Fold shape arithmetic, and the branches and sequences that it decides."""
    import onnx_ir

    # The public function has no way to leave subgraphs alone.
    from onnxscript.optimizer._constant_folding import FoldConstantsPass

    class TopLevelFolder(FoldConstantsPass):
        def visit_attribute(self, attr: onnx_ir.Attr) -> None:
            """Subgraphs stay as they are."""

    def should_fold(node: onnx_ir.Node) -> bool:
        # It cannot fold several outputs; ONNX Runtime does those, and the weights, afterwards.
        return node.op_type not in _NEVER_FOLDED and len(node.outputs) == 1

    weightless = without_weights(graph)
    proto = to_proto(replace(weightless, specs=graph.specs))
    proto.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(spec.dtype), spec.shape)
        for name, spec in graph.specs.items()
        if name not in weightless.specs and name not in graph.outputs
    )
    model = onnx_ir.from_proto(proto)
    TopLevelFolder(
        shape_inference=True,
        input_size_limit=limits.FOLDED_VALUES,
        output_size_limit=limits.FOLDED_VALUES,
        should_fold=should_fold,
    )(model)
    return with_weights(onnx_ir.to_proto(model), graph)
