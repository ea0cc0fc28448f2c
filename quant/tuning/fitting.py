"""Walking through the network with the exact integers, and fitting each layer to the float model's output."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from npubench.models.executor import Executor
from npubench.models.graph import Array, Graph, Tensors
from npubench.quant.calibration import map_in_order
from npubench.quant.targets.noe.compiler import build_program, port
from npubench.quant.targets.noe.operators import LINEAR, Operator
from npubench.quant.targets.noe.plan import Plan
from npubench.quant.targets.noe.program import Simulator
from npubench.quant.targets.noe.step import Step
from npubench.quant.targets.noe.weights import quantize_weights
from npubench.quant.tuning.design import Build, Design
from npubench.quant.tuning.editing import before_activation, with_layers
from npubench.quant.tuning.evidence import Sampler
from npubench.quant.tuning.gains import without_gain_errors
from npubench.quant.tuning.rounding import round_weights

# The vendor gives a scale of 1 to a channel whose weights are all below about 1e-7.
_SMALLEST_PEAK = 1e-6
# Well inside 32 bits, which a dead channel's bias would otherwise pass.
_LARGEST_BIAS = 1 << 28


def fit_weights(
    built: Build, samples: Sequence[Tensors], threads: int, go_on: Callable[[int], bool]
) -> Design:
    """Float weights that the vendor will turn into exactly the integers chosen here.

    `go_on` is told how many layers are done. Once it says no, the rest are rounded without data.
    """
    plan, clips = without_gain_errors(built)
    walk = _Walk(plan, samples, threads)
    fitted = {}
    for done, step in enumerate(plan.steps):
        if not go_on(done):
            walk.stop()
        if step.layer.op in LINEAR and step.weights and step.settings.weight_bits == 8:
            step = _fitted(step, walk)
            fitted[step.layer.outputs[0]] = step.layer.parameters
        else:
            walk.advance_float(step.layer)
        walk.advance_integers(step)
    layers = [
        replace(layer, weight=new[0], bias=new[1]) if (new := fitted.get(layer.outputs[0])) else layer
        for layer in built.design.network.layers
    ]
    return replace(built.design, network=with_layers(built.design.network, layers), clips=clips)


def _fitted(step: Step, walk: "_Walk") -> Step:
    layer, source, output = step.layer, step.formats[0], step.output
    (weight, bias), groups = layer.parameters, layer.attributes.get("group", 1)
    ratio = float(output.scale) / float(source.scale)
    weights = weight.reshape(groups, len(weight) // groups, -1) * ratio
    biases = bias.reshape(groups, -1) * output.scale
    evidence = None
    if walk.running and layer.op != "ConvTranspose" and layer.inputs[0] not in step.graph.constants:
        sampler = Sampler(step, len(walk.floats))
        rows = walk.advance_float(layer, sampler, walk.reader(layer.inputs[0], step))
        evidence = sampler.evidence(rows, weights, biases)
    else:
        walk.advance_float(layer)
    least = np.maximum(_SMALLEST_PEAK * ratio / 127, abs(biases[..., None]) / _LARGEST_BIAS)
    rounded = round_weights(weights, evidence, least)
    weight = (rounded.integers * rounded.factors / ratio).reshape(weight.shape).astype(np.float32)
    factors = rounded.factors[..., 0]
    bias = (np.rint((biases + rounded.shifts) / factors) * factors / output.scale).ravel().astype(np.float32)
    return replace(
        step,
        layer=replace(layer, weight=weight, bias=bias),
        weights=quantize_weights(weight, bias, groups, source, output, step.settings),
    )


class _Walk:
    """Each sample's live tensors, in the float model and in the NPU's buffers."""

    def __init__(self, plan: Plan, samples: Sequence[Tensors], threads: int) -> None:
        self._plan, self._graph, self._threads = plan, plan.network.graph, threads
        self.floats = [dict(feeds) for feeds in samples]
        self._buffers = [{name: port(plan, name).encode(x) for name, x in feeds.items()} for feeds in samples]
        self._unread = Counter(name for step in plan.steps for name in self._inputs(step.layer))

    @property
    def running(self) -> bool:
        return bool(self.floats)

    def stop(self) -> None:
        self.floats, self._buffers = [], []

    def reader(self, name: str, step: Step) -> Callable[[int], Array]:
        """A sample's tensor `name`, as the integers that `step` gets after any Cast."""
        held, wanted = port(self._plan, name), step.formats[0]
        if held.format == wanted:
            return lambda index: self._buffers[index][name]
        return lambda index: wanted.quantize(held.decode(self._buffers[index][name]))

    def advance_float(
        self, layer: Operator, sampler: Sampler | None = None, stored: Callable[[int], Array] | None = None
    ) -> list[tuple[Array, Array]]:
        if not self.running:
            return []
        graph = self._alone(layer)
        outputs = dict.fromkeys([*graph.outputs, *([before_activation(layer)] if sampler else [])])
        executor = Executor(graph.computing(outputs), 1)

        def run(index: int) -> tuple[Array, Array] | None:
            live = self.floats[index]
            results = executor.run({name: live[name] for name in graph.inputs})
            # ONNX Runtime's arena would stay alive behind its results.
            live.update({name: results[name].copy() for name in graph.outputs})
            self._drop_finished(live, graph)
            if sampler and stored:
                return sampler.rows(index, stored(index), results[before_activation(layer)])
            return None

        return [rows for rows in map_in_order(run, range(len(self.floats)), self._threads) if rows]

    def advance_integers(self, step: Step) -> None:
        if not self.running:
            return
        graph = self._alone(step.layer)
        alone = replace(self._plan, network=replace(self._plan.network, graph=graph), steps=[step])
        simulator = Simulator(build_program(alone), 1)

        def run(live: Tensors) -> None:
            live.update(simulator.execute(live))
            self._drop_finished(live, graph)

        list(map_in_order(run, self._buffers, self._threads))
        self._unread.subtract(graph.inputs)

    def _drop_finished(self, live: Tensors, graph: Graph) -> None:
        for name in graph.inputs:
            if self._unread[name] == 1:
                del live[name]

    def _inputs(self, layer: Operator) -> list[str]:
        return [name for name in dict.fromkeys(layer.reads) if name not in self._graph.constants]

    def _alone(self, layer: Operator) -> Graph:
        outputs = [name for name in layer.outputs if name]
        return replace(self._graph, nodes=layer.source, inputs=self._inputs(layer), outputs=outputs)
