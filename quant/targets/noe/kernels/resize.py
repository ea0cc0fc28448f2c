"""Nearest and bilinear resizing of the stored integers."""

from collections.abc import Callable
from functools import reduce
from itertools import product
from operator import add

import numpy as np

from npubench.models.graph import Array, Graph, Node
from npubench.quant.targets.noe.requantize import wide_enough
from npubench.quant.targets.noe.step import Step
from npubench.quant.targets.noe.values import Value, byte_offset, channels_last

_WEIGHT_UNIT = 1 << 13
# From an output's index and the two sizes to a position in the input. The vendor ignores the node's `scales`.
_POSITIONS: dict[str, Callable[[Array, int, int], Array]] = {
    "half_pixel": lambda index, inside, outside: (index + 0.5) * inside / outside - 0.5,
    "pytorch_half_pixel": lambda index, inside, outside: (
        ((index + 0.5) * inside / outside - 0.5) * (outside > 1)
    ),
    "align_corners": lambda index, inside, outside: index * (inside - 1) / max(outside - 1, 1),
    "asymmetric": lambda index, inside, outside: index * inside / outside,
}
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def is_plain_resize(node: Node, graph: Graph) -> bool:
    inside, outside, options = (
        graph.specs[node.inputs[0]].shape,
        graph.specs[node.outputs[0]].shape,
        node.attributes,
    )
    return (
        len(inside) == 4
        and inside[:2] == outside[:2]
        and options.get("mode") != "cubic"
        and not options.get("antialias")
        and options.get("coordinate_transformation_mode", "half_pixel") in _POSITIONS
    )


def resize(step: Step, x: Value) -> Value:
    options, out = step.layer.attributes, step.output
    locate = _POSITIONS[options.get("coordinate_transformation_mode", "half_pixel")]
    positions = [
        locate(np.arange(outside), inside, outside)
        for inside, outside in zip(x.shape[2:], step.shape[2:], strict=True)
    ]
    order, undo = channels_last(4)
    data = (x.bytes or x.centred).transpose(order)

    def inside(indices: Array, axis: int) -> Array:
        return np.clip(indices, 0, x.shape[2 + axis] - 1)

    if options.get("mode", "nearest") == "nearest":
        pick = _NEAREST[options.get("nearest_mode", "round_prefer_floor")]
        picked = (
            data.take(inside(pick(positions[1]), 1), 2).take(inside(pick(positions[0]), 0), 1).transpose(undo)
        )
        return (Value.from_bytes if x.bytes else Value.from_centred)(picked, out, step.shape)

    sides = []
    for axis, position in enumerate(positions):
        fraction = position - np.maximum(np.floor(position), 0)
        sides.append(
            [(inside(np.floor(position), axis), 1 - fraction), (inside(np.ceil(position), axis), fraction)]
        )
    exact_type = wide_enough(2 * _WEIGHT_UNIT << out.bits)
    shift = byte_offset(out) if x.bytes else out.zero
    corners = []
    for (rows, row_weights), (columns, column_weights) in product(*sides):
        weights = np.floor(np.outer(row_weights, column_weights) * _WEIGHT_UNIT + 0.5) / _WEIGHT_UNIT
        corners.append((data.take(columns, 2).cast(exact_type) - shift).take(rows, 1) * weights[..., None])
    # Rounding comes before the zero point, which would change the side that a tie falls on.
    raw = reduce(add, corners).round().clip(*out.limits).cast(np.float32).transpose(undo)
    return Value.from_centred(raw + out.zero, out, step.shape)
