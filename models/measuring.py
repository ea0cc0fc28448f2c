"""Finding by one run the shapes that ONNX cannot infer, such as those after ONNX Runtime's own operators."""

from dataclasses import replace

import numpy as np

from npubench.models.data.synthetic import RandomDataset
from npubench.models.folding import is_foldable
from npubench.models.graph import Graph, Node, TensorSpec
from npubench.models.sizes import run_while_loading

_SHAPED_BY_DATA = (
    *("Compress", "If", "ImageDecoder", "Loop", "NonMaxSuppression", "NonZero", "SequenceAt"),
    *("StringNormalizer", "StringSplit", "Unique"),
)
# For each operator, the first of the inputs whose values decide its output's shape.
_FIRST_SHAPE_OPERAND = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), 0),
    **dict.fromkeys(("MelWeightMatrix", "Range"), 0),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "Expand", "OneHot", "Pad"), 1),
    **dict.fromkeys(("Reshape", "Resize", "Slice", "Split", "Squeeze", "STFT", "Tile", "TopK"), 1),
    **dict.fromkeys(("Unsqueeze", "Upsample"), 1),
    **{f"Reduce{kind}": 1 for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod")},
    **dict.fromkeys(("ReduceSum", "ReduceSumSquare"), 1),
    "MaxUnpool": 2,
}


def measure_missing_specs(graph: Graph) -> Graph:
    """Adds those specs, and folds the shape arithmetic on them. The same object if none is missing."""
    static = set(graph.specs)
    fixed = set(graph.constants)
    wanted: list[str] = []
    for node in graph.nodes:
        if not static.issuperset(node.reads) or _is_shaped_by_data(node, fixed):
            continue
        outputs = [name for name in node.outputs if name]
        reads_new_value = not graph.constants.keys() >= set(node.reads) and fixed.issuperset(node.reads)
        if node.op in ("Shape", "Size") or (reads_new_value and is_foldable(node)):
            fixed.update(outputs)
        wanted += [name for name in outputs if name in fixed or name not in static]
        static.update(outputs)
    if not wanted:
        return graph
    feeds = next(iter(RandomDataset(graph.input_specs))).feeds
    values = run_while_loading(graph.subgraph(wanted), feeds, capped=True)
    tensors = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    return replace(
        graph,
        nodes=[node for node in graph.nodes if node.outputs[0] not in fixed],
        constants=graph.constants | {name: value for name, value in tensors.items() if name in fixed},
        specs=graph.specs
        | {name: TensorSpec(name, value.shape, value.dtype) for name, value in tensors.items()},
    )


def _is_shaped_by_data(node: Node, fixed: set[str]) -> bool:
    operands = node.inputs[_FIRST_SHAPE_OPERAND.get(node.op, len(node.inputs)) :]
    return node.op in _SHAPED_BY_DATA or not fixed.issuperset(filter(None, operands))
