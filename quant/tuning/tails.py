"""How far each channel's values will reach on data that calibration has not seen.

A sample's largest value in a channel is taken to follow a Gumbel distribution. A range ends where the
clipping error that widening saves equals the rounding error that it adds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import log, prod

import numpy as np

from npubench.models.builder import GraphBuilder
from npubench.models.executor import Executor
from npubench.models.graph import Array, Node, Tensors, TensorSpec
from npubench.quant.calibration.observers import map_in_order
from npubench.quant.targets.noe.network import LayerGraph
from npubench.quant.targets.noe.operators import Operator
from npubench.quant.targets.noe.rules import Output
from npubench.quant.tuning.editing import before_activation, wiring

# A few channels in every layer have a far longer tail than their samples show: its share, and its length.
_TAILS = ((1, 1), (0.01, 2))
# A vector's outlier is often the very feature that decides the result.
_VECTOR_CAUTION = 2
_TRIED_SCALES = np.arange(0, 24, 0.25)
# Frames of one clip hardly differ, which says nothing of the next clip.
_LEAST_RELATIVE_SCALE = 0.06
_MASK_MAGNITUDE = 1e8
# Smaller chances count for nothing, and their products would be slow subnormal numbers.
_LEAST_EXPONENT = -50
_EVERYTHING = (-np.inf, np.inf)
_GIVES = {
    **dict.fromkeys(("HardSigmoid", "Sigmoid", "Softmax"), (0, 1)),
    **dict.fromkeys(("Relu", "Softplus", "Square"), (0, np.inf)),
    "Gelu": (-0.17, np.inf),
    "HardSwish": (-0.375, np.inf),
    "Mish": (-0.31, np.inf),
    "Relu6": (0, 6),
    "SiLU": (-0.279, np.inf),
    "Tanh": (-1, 1),
}
# Beyond these inputs, the function's 8-bit result no longer changes.
_FEELS = {
    "Gelu": (-4, np.inf),
    "HardSwish": (-3, np.inf),
    "Relu": (0, np.inf),
    "Relu6": (0, 6),
    "SiLU": (-8, np.inf),
    "Sigmoid": (-6.5, 6.5),
    "Tanh": (-3.5, 3.5),
}


@dataclass(frozen=True)
class Tails:
    """`peaks` is (2, samples, channels): the negated smallest values, then the largest, before any fused
    rectifier. `limits` is (2, channels), and says in the same way how far it is of any use to reach."""

    peaks: Array
    limits: Array
    positions: int
    #: How much more clipping counts than the model says.
    caution: float = 1

    @cached_property
    def reach(self) -> Array:
        """(2, channels): how far below and above zero each channel would reach, if it could choose."""
        mode, scale = self._fit
        ends = np.clip(mode + scale * _TRIED_SCALES[:, None, None], 0, self.limits)
        best = (self._clipping(ends) + self._rounding(ends)).argmin(axis=0)
        reach: Array = np.take_along_axis(ends, best[None], axis=0)[0]
        return reach

    def as_one_range(self) -> "Tails":
        """A vector has too few values in a channel to fit a tail to, so its channels are taken together."""
        if self.positions > 1:
            return self
        channels = self.peaks.shape[2]
        peaks, limits = self.peaks.max(axis=2, keepdims=True), self.limits.max(axis=1, keepdims=True)
        return Tails(peaks, limits, channels, self.caution * _VECTOR_CAUTION / channels**0.25)

    def error(self, below: Array, above: Array) -> Array:
        """The squared error expected in a channel of one sample, under each of some ranges."""
        ends = np.stack(np.broadcast_arrays(below, above), axis=1)[..., None]
        total: Array = self._clipping(ends).mean(axis=2).sum(axis=1) + self._rounding(below + above)
        return total

    @cached_property
    def _fit(self) -> tuple[Array, Array]:
        mean, samples = self.peaks.mean(axis=1), self.peaks.shape[1]
        scale = np.maximum(
            self.peaks.std(axis=1) * np.sqrt(6) / np.pi, (self.peaks.max(axis=1) - mean) / np.log(samples + 1)
        )
        scale = np.maximum(scale, _LEAST_RELATIVE_SCALE * abs(mean)) + 1e-20
        return mean - np.euler_gamma * scale, scale

    def _rounding(self, width: Array) -> Array:
        return self.positions * (width / 255) ** 2 / 12

    def _clipping(self, ends: Array) -> Array:
        mode, scale, limits, ends = (x.astype(np.float32) for x in (*self._fit, self.limits, ends))
        beyond = mode - ends
        cut, room = (np.square(x.clip(0, np.inf)) for x in (beyond, limits - ends))
        expected = np.zeros(room.shape, np.float32)
        for share, stretch in _TAILS:
            spread = scale * stretch
            count = np.exp((beyond / spread).clip(_LEAST_EXPONENT, log(self.positions)))
            count *= np.minimum(2 * spread**2 + cut, room)
            # Neighbouring values clip together and their errors add up, the more so the finer the map.
            expected += count * (share * self.caution * 2 * self.positions**0.25)
        return expected


def _own_range_layers(network: LayerGraph) -> list[Operator]:
    """The layers whose one output is calibrated, and not given its format by another rule."""
    return [
        layer
        for layer, rule in zip(network.layers, network.rules, strict=True)
        if rule.output not in (Output.INHERITED, Output.PROBABILITY)
        and not rule.floating
        and len(layer.outputs) == 1
        and network.graph.specs[layer.outputs[0]].size
    ]


def measure_peaks(network: LayerGraph, samples: Sequence[Tensors], threads: int) -> Tensors:
    """`Tails.peaks` for each tensor with a range of its own, except masks that hold infinities."""
    graph, layers = network.graph, _own_range_layers(network)
    builder = GraphBuilder(graph.opset, reserved=graph.names(), sharing=True)
    builder.graph = replace(graph, nodes=[], constants=dict(graph.constants))
    watched, ends = {before_activation(layer) for layer in layers}, {}
    for node in graph.nodes:
        builder.graph.nodes.append(node)
        for name in watched.intersection(node.outputs):
            shape = graph.specs[name].shape
            rows = builder.reshape(name, [*shape[:2], -1] if len(shape) > 1 else [1, 1, -1])
            both = (builder.reduce(op, rows, [2]) for op in ("ReduceMin", "ReduceMax"))
            ends[name] = builder.add("Concat", *both, axis=2)
    if not ends:
        return {}
    executor = Executor(builder.finish(ends.values()), 1, in_order=True)
    seen = list(map_in_order(executor.run, samples, threads))
    peaks = {}
    for layer in layers:
        extremes = np.concatenate([each[ends[before_activation(layer)]] for each in seen]).astype(np.float64)
        if abs(extremes).max() < _MASK_MAGNITUDE:
            peaks[layer.outputs[0]] = np.stack([-extremes[..., 0], extremes[..., 1]])
    return peaks


def fit_tails(network: LayerGraph, peaks: Tensors, caution: float = 1) -> dict[str, Tails]:
    limits, writers = _Limits(network), wiring(network)[0]
    return {
        name: Tails(
            own, limits.of(writers[name], own.shape[2]), _positions(network.graph.specs[name]), caution
        )
        for name, own in peaks.items()
    }


def _positions(spec: TensorSpec) -> int:
    return prod(spec.shape[2:]) if len(spec.shape) > 1 else spec.size


class _Limits:
    """What a layer can give, cut down to what its readers can tell apart."""

    def __init__(self, network: LayerGraph) -> None:
        self._outputs = network.graph.outputs
        self._readers = wiring(network)[1]

    def of(self, layer: Operator, channels: int) -> Array:
        low, high = _interval(layer.activation or layer, _GIVES)
        felt_low, felt_high = self._felt(layer.outputs[0])
        ends = np.broadcast_arrays(
            -np.maximum(low, felt_low), np.minimum(high, felt_high), np.zeros(channels)
        )
        return np.maximum(ends[:2], 0)

    def _felt(self, name: str) -> tuple[Array | float, Array | float]:
        readers = self._readers[name]
        if name in self._outputs or not readers:
            return _EVERYTHING
        gate, *others = readers
        gated = len(others) == 1 and others[0].op == "Mul" and gate.outputs[0] in others[0].inputs
        if gated and gate.op == "HardSigmoid":
            return _interval(gate, _FEELS)[0], np.inf
        if gated and gate.activation and gate.activation.op == "Relu6" and gate.weight is not None:
            weight, bias = gate.parameters
            if weight.size == len(weight) == gate.attributes.get("group") and (weight > 0).all():
                return -bias / weight.ravel(), np.inf
        lows, highs = zip(*(_interval(reader, _FEELS) for reader in readers), strict=True)
        return min(lows), max(highs)


def _interval(layer: Node, table: dict[str, tuple[float, float]]) -> tuple[float, float]:
    options = layer.attributes
    if layer.op == "Clip" and "min" in options:
        return options["min"], options["max"]
    if layer.op == "HardSigmoid" and table is _FEELS and (slope := options.get("alpha", 0.2)) > 0:
        return -options.get("beta", 0.5) / slope, (1 - options.get("beta", 0.5)) / slope
    return table.get(layer.op, _EVERYTHING)
