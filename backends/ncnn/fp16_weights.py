"""Storing a checked float32 conversion's weights in fp16, byte for byte as pnnx does."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from npubench.backends.ncnn.binding import PARAM, WEIGHTS
from npubench.backends.ncnn.weights import load_weights
from npubench.findings import Finding, name_some
from npubench.models.graph import Array, Graph
from npubench.quant.targets.ncnn.param import parse_layers
from npubench.quant.targets.ncnn.weights import write_weights

_UNROUNDED = "float32"
# What pnnx puts after an odd number of values.
_PADDING = (0x2283).to_bytes(2, "little")
_SMALLEST_NORMAL, _FIRST_OVERFLOW = 2.0**-14, 65520
# Of an array's norm. Rounding alone loses up to 0.05 %.
_NOTABLE_LOSS = 1e-2


def unrounded(folder: Path) -> Path:
    """The folder with an artifact's most exact weights."""
    return folder / _UNROUNDED if (folder / _UNROUNDED).is_dir() else folder


def store_in_fp16(folder: Path, graph: Graph) -> list[Finding]:
    """Rewrite the folder's `WEIGHTS`. The findings name the nodes of `graph` whose weights do not fit."""
    layers = parse_layers((folder / PARAM).read_text(encoding="utf-8"))
    stored, overflowing, flushed = [], [], []
    for layer, weights in zip(layers, load_weights(folder), strict=True):
        stored += [replace(each, values=_round(each.values)) if each.tagged else each for each in weights]
        for values in (each.values for each in weights if each.tagged):
            sizes = np.abs(values[np.isfinite(values)])
            if sizes.max(initial=0) >= _FIRST_OVERFLOW:
                overflowing.append(_reader(graph, values)[0] or layer.name)
            elif np.linalg.norm(sizes[sizes < _SMALLEST_NORMAL]) > _NOTABLE_LOSS * np.linalg.norm(sizes):
                node, is_bias = _reader(graph, values)
                # A bias that small is as good as zero, but a weight that small may meet large values.
                flushed += [] if is_bias else [node or layer.name]
    (folder / _UNROUNDED).mkdir()
    shutil.copyfile(folder / PARAM, folder / _UNROUNDED / PARAM)
    (folder / WEIGHTS).rename(folder / _UNROUNDED / WEIGHTS)
    (folder / WEIGHTS).write_bytes(write_weights(stored, _PADDING))
    return [
        Finding(
            code,
            f"pnnx stores weights in fp16, where some of {name_some(names)} {fate}. "
            "ncnn.fp16_weights=false, which is pnnx's fp16=0, stores them in float32.",
            layers=tuple(names),
        )
        for code, fate, names in (
            ("fp16-weights-overflow", "become infinite", list(dict.fromkeys(overflowing))),
            ("fp16-weights-flushed", "become zero, being under 6.1e-05", list(dict.fromkeys(flushed))),
        )
        if names
    ]


def _round(values: Array) -> Array:
    """pnnx rounds ties away from zero, and writes no subnormal numbers."""
    # Setting the lowest bit moves a tie outwards, and no other value across one.
    nudged = np.where(np.isinf(values), values, (values.view(np.uint32) | np.uint32(1)).view(np.float32))
    with np.errstate(over="ignore"):
        halves: Array = nudged.astype(np.float16)
    halves.view(np.uint16)[np.abs(values) < _SMALLEST_NORMAL] &= 0x8000
    return halves


def _reader(graph: Graph, values: Array) -> tuple[str | None, bool]:
    """The node that reads these values, which pnnx may have reordered, and whether it adds them."""
    ordered = np.sort(values)
    for node in graph.nodes:
        for index, weight in enumerate(map(graph.constants.get, node.inputs)):
            if weight is not None and weight.size == values.size and (np.sort(weight, None) == ordered).all():
                return node.name, node.op == "Add" or (node.op, index) == ("Gemm", 2)
    return None, False
