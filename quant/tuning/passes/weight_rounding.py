"""Walking through the network with the exact integers, and fitting each layer to the float model's output."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from npubench.models.executor import Executor
from npubench.models.graph import Tensors
from npubench.quant.calibration.observers import map_in_order
from npubench.quant.targets.noe.compiler import build_program, port
from npubench.quant.targets.noe.network import lone_graph
from npubench.quant.targets.noe.operators import LINEAR
from npubench.quant.targets.noe.plan import QuantPlan
from npubench.quant.targets.noe.program import Simulator
from npubench.quant.targets.noe.step import LayerPlan
from npubench.quant.targets.noe.tuning.multipliers import without_gain_errors
from npubench.quant.targets.noe.weights import quantize_weights
from npubench.quant.tuning.candidate import Build, Design
from npubench.quant.tuning.editing import before_activation, with_layers
from npubench.quant.tuning.gptq import round_weights
from npubench.quant.tuning.layer_data import Sampler
from npubench.quant.tuning.walk import Walk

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
    fitted, running = {}, True
    with ThreadPoolExecutor(threads) as pool:
        floats, integers = Walk(plan, samples, pool), Walk(plan, _encoded(plan, samples), pool)
        # Rounding takes one core, so the float model goes on ahead meanwhile.
        ahead = map_in_order(lambda step: _advance_float(floats, step) if running else None, plan.steps, 1)
        for done, (step, sampler) in enumerate(zip(plan.steps, ahead, strict=True)):
            running = go_on(done) and running
            if _is_fitted(step):
                if sampler and running:
                    _sample_inputs(integers, plan, step, sampler)
                step = _fitted(step, sampler if running else None)
                fitted[step.layer.outputs[0]] = step.layer.parameters
            if running:
                _advance_integers(integers, plan.only(step))
    layers = [
        replace(layer, weight=new[0], bias=new[1]) if (new := fitted.get(layer.outputs[0])) else layer
        for layer in built.design.network.layers
    ]
    return replace(built.design, network=with_layers(built.design.network, layers), clips=clips)


def _is_fitted(step: LayerPlan) -> bool:
    return step.layer.op in LINEAR and step.weights is not None and step.settings.weight_bits == 8


def _fitted(step: LayerPlan, sampler: Sampler | None) -> LayerPlan:
    layer, source, output = step.layer, step.formats[0], step.output
    (weight, bias), groups = layer.parameters, layer.attributes.get("group", 1)
    ratio = float(output.scale) / float(source.scale)
    weights = weight.reshape(groups, len(weight) // groups, -1) * ratio
    biases = bias.reshape(groups, -1) * output.scale
    evidence = sampler.evidence(weights, biases) if sampler else None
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


def _encoded(plan: QuantPlan, samples: Sequence[Tensors]) -> list[Tensors]:
    return [{name: port(plan, name).encode(x) for name, x in feeds.items()} for feeds in samples]


def _advance_float(walk: Walk, step: LayerPlan) -> Sampler | None:
    """Gives a sampler that holds the targets, for a layer that can learn from data."""
    layer, graph = step.layer, lone_graph(step.graph, step.layer)
    learns = _is_fitted(step) and layer.op != "ConvTranspose" and layer.inputs[0] not in graph.constants
    sampler = Sampler(step, len(walk.live)) if learns else None
    outputs = dict.fromkeys([*graph.outputs, *([before_activation(layer)] if sampler else [])])
    executor = Executor(graph.subgraph(outputs), 1)

    def run(index: int, feeds: Tensors) -> Tensors:
        results = executor.run(feeds)
        if sampler:
            sampler.add_target(index, results[before_activation(layer)])
        # ONNX Runtime's arena would stay alive behind its results.
        return {name: results[name].copy() for name in graph.outputs}

    walk.advance(graph, run)
    return sampler


def _sample_inputs(walk: Walk, plan: QuantPlan, step: LayerPlan, sampler: Sampler) -> None:
    """As the integers that `step` gets after any Cast."""
    held, wanted = port(plan, step.layer.inputs[0]), step.formats[0]

    def visit(index: int, live: Tensors) -> None:
        stored = live[held.name]
        sampler.add_input(index, stored if held.format == wanted else wanted.quantize(held.decode(stored)))

    walk.each(visit)


def _advance_integers(walk: Walk, alone: QuantPlan) -> None:
    simulator = Simulator(build_program(alone), 1)
    walk.advance(alone.network.graph, lambda _, buffers: simulator.execute(buffers))
