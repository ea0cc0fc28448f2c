"""Weight rounding by layer-wise reconstruction: each layer, fed the exact integers, is fitted to float."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from npubench.models.executor import Executor
from npubench.models.graph import Array, Graph, Tensors
from npubench.quant.core.layers import LINEAR, Operator
from npubench.quant.core.plan import LayerPlan, QuantPlan
from npubench.quant.threads import map_in_order
from npubench.quant.tuning.candidate import Candidate
from npubench.quant.tuning.editing import before_activation, with_layers
from npubench.quant.tuning.gptq import round_weights
from npubench.quant.tuning.layer_data import LayerSampler
from npubench.quant.tuning.ranges import Clip
from npubench.quant.tuning.search import Pass
from npubench.quant.tuning.trials import TuningData
from npubench.quant.tuning.tuner import Attempt

# Rounding holds a few tensors of every sample, as floats and as integers.
_MOST_BYTES = 2.5e9
_BYTES_FOR_EACH_VALUE_OF_THE_LARGEST_TENSOR = 15


class WeightRounding(Pass):
    """Chooses float weights that the vendor will turn into exactly the integers that GPTQ found.

    A target's subclass says which scales its requantization holds exactly. If the result is no better than
    the model as given, no earlier pass is kept either.
    """

    name = "weight rounding"
    detail = "error compensation and bias correction"

    @abstractmethod
    def snap_ranges(self, candidate: Candidate, plan: QuantPlan) -> tuple[QuantPlan, dict[str, Clip]]:
        """The candidate's plan and clips, with any ranges moved to where the target has no gain error."""

    @abstractmethod
    def snap_scales(self, wanted: Array, biases: Array, ratio: float) -> Array:
        """For each channel, a scale near `wanted` that the target holds exactly.

        Scales and `biases` are in output steps. `ratio` is the input's step over the output's.
        """

    @abstractmethod
    def requantized(self, step: LayerPlan) -> LayerPlan:
        """The step with its layer's weights quantized again."""

    def apply(self, candidate: Candidate, data: TuningData) -> Candidate:
        rounded = self.rounded(candidate, data, "Rounding the weights")
        helps = rounded.score.relative_to(data.baseline_score) < 1
        data.attempts = [replace(attempt, kept=attempt.kept and helps) for attempt in data.attempts]
        data.attempts.append(Attempt(self.name, helps, rounded.score, self.detail))
        return rounded

    def rounded(self, candidate: Candidate, data: TuningData, description: str) -> Candidate:
        """The candidate with its weights rounded, calibrated afresh and scored."""
        quantizer = data.target.quantizer
        plan, clips = self.snap_ranges(candidate, candidate.plan(quantizer))
        fitted = self._reconstruct(plan, candidate, data, description)
        layers = [fitted.get(layer.outputs[0], layer) for layer in candidate.network.layers]
        network = quantizer.fuse(with_layers(candidate.network, layers))
        statistics = data.observe(network, {x for x, clip in clips.items() if clip.kind == "aciq_gauss"})
        return data.scored(Candidate(network, statistics, clips, candidate.precisions, unrounded=candidate))

    def _reconstruct(
        self, plan: QuantPlan, candidate: Candidate, data: TuningData, description: str
    ) -> dict[str, Operator]:
        """The int8 linear layers with new weights, by output. Once time is up, they get no data."""
        samples, fitted, running = _affordable(data.calibration, plan), {}, True
        encoded = [{name: plan.port(name).encode(x) for name, x in feeds.items()} for feeds in samples]

        def is_rounded(step: LayerPlan) -> bool:
            promoted = step.layer.outputs[0] in candidate.precisions
            return step.layer.op in LINEAR and step.weights is not None and not promoted

        with ThreadPoolExecutor(data.job.threads) as pool:
            floats, integers = _Walk(plan, samples, pool), _Walk(plan, encoded, pool)
            # Rounding takes one core, so the float model goes on ahead meanwhile.
            ahead = map_in_order(
                lambda step: _advance_float(floats, step, is_rounded(step)) if running else None,
                plan.steps,
                1,
            )
            for done, (step, sampler) in enumerate(zip(plan.steps, ahead, strict=True)):
                data.job.report(description, done, len(plan.steps))
                running = data.has_time() and running
                if is_rounded(step):
                    if sampler and running:
                        _sample_inputs(integers, plan, step, sampler)
                    step = self._fitted(step, sampler if running else None)
                    fitted[step.layer.outputs[0]] = step.layer
                if running:
                    _advance_integers(integers, plan.only(step), data)
        return fitted

    def _fitted(self, step: LayerPlan, sampler: LayerSampler | None) -> LayerPlan:
        layer, gain = step.layer, step.output.reciprocal
        (weight, bias), groups = layer.parameters, layer.attributes.get("group", 1)
        ratio = float(gain) / float(step.formats[0].reciprocal)
        weights = weight.reshape(groups, len(weight) // groups, -1) * ratio
        biases = bias.reshape(groups, -1) * gain
        seen = sampler.data(weights, biases) if sampler else None
        rounded = round_weights(
            weights, seen, lambda wanted: self.snap_scales(wanted, biases[..., None], ratio)
        )
        weight = (rounded.integers * rounded.scales / ratio).reshape(weight.shape).astype(np.float32)
        scales = rounded.scales[..., 0]
        bias = (
            (np.rint((biases + rounded.bias_correction) / scales) * scales / gain).ravel().astype(np.float32)
        )
        return self.requantized(replace(step, layer=replace(layer, weight=weight, bias=bias)))


def _affordable(samples: Sequence[Tensors], plan: QuantPlan) -> Sequence[Tensors]:
    specs = plan.network.graph.specs
    largest = max(specs[name].size for step in plan.steps for name in step.layer.outputs if name)
    room = max(1, int(_MOST_BYTES / (_BYTES_FOR_EACH_VALUE_OF_THE_LARGEST_TENSOR * largest + 1)))
    return samples[:: -(-len(samples) // room)]


class _Walk:
    """Takes every sample through a network, layer by layer. `live` has the tensors that later layers read."""

    def __init__(self, plan: QuantPlan, samples: Sequence[Tensors], pool: ThreadPoolExecutor) -> None:
        self.live = [dict(feeds) for feeds in samples]
        self._unread = Counter(name for step in plan.steps for name in set(step.layer.reads))
        self._pool = pool

    def each(self, visit: Callable[[int, Tensors], object]) -> None:
        list(self._pool.map(visit, range(len(self.live)), self.live))

    def advance(self, layer: Graph, run: Callable[[int, Tensors], Tensors]) -> None:
        """`run` gives the layer's outputs from a sample's index and the layer's inputs."""
        self._unread.subtract(layer.inputs)
        finished = [name for name in layer.inputs if not self._unread[name]]

        def visit(index: int, live: Tensors) -> None:
            live.update(run(index, {name: live[name] for name in layer.inputs}))
            for name in finished:
                del live[name]

        self.each(visit)


def _advance_float(walk: _Walk, step: LayerPlan, rounded: bool) -> LayerSampler | None:
    """Run one float layer. Gives a sampler that holds the targets, for a layer that can learn from data."""
    layer, graph = step.layer, step.layer.graph(step.graph)
    learns = rounded and layer.op != "ConvTranspose" and layer.inputs[0] not in graph.constants
    sampler = LayerSampler(step, len(walk.live)) if learns else None
    outputs = dict.fromkeys([*graph.outputs, *([before_activation(layer)] if sampler else [])])
    executor = Executor(graph.subgraph(outputs), 1, pooled=False)

    def run(index: int, feeds: Tensors) -> Tensors:
        results = executor.run(feeds)
        if sampler:
            sampler.add_target(index, results[before_activation(layer)])
        return {name: results[name] for name in graph.outputs}

    walk.advance(graph, run)
    return sampler


def _sample_inputs(walk: _Walk, plan: QuantPlan, step: LayerPlan, sampler: LayerSampler) -> None:
    """Sample the integers that `step` gets after any Cast."""
    held, wanted = plan.port(step.layer.inputs[0]), step.formats[0]

    def visit(index: int, live: Tensors) -> None:
        stored = live[held.name]
        sampler.add_input(index, stored if held.format == wanted else wanted.quantize(held.decode(stored)))

    walk.each(visit)


def _advance_integers(walk: _Walk, alone: QuantPlan, data: TuningData) -> None:
    simulator = data.simulator(alone)
    walk.advance(alone.network.graph, lambda _, buffers: simulator.execute(buffers))
