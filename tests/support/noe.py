"""Quantizing small graphs for `noe`, and a plain int64 model of its rules."""

from itertools import product
from pathlib import Path

import numpy as np

from npubench.backends.registry import parse_options
from npubench.models.serde import infer_specs
from npubench.quant.core.program import Simulator
from npubench.quant.targets.noe.lowering import build_program
from npubench.quant.targets.noe.settings import RECOMMENDED, OptimizerSettings
from npubench.quant.targets.noe.target import NoeQuantTarget

from support.graphs import Samples

GOLDEN = Path(__file__).resolve().parents[1] / "quant" / "noe" / "golden"


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def random_samples(graph, count=3, seed=0):
    return [
        {
            spec.name: normal([seed, index, position], *spec.shape)
            for position, spec in enumerate(graph.input_specs)
        }
        for index in range(count)
    ]


def noe_options(workload, settings):
    return parse_options("noe", workload.options.get("noe", {}) | settings)


def calibrate(graph, settings, samples, threads):
    return NoeQuantTarget(settings).calibrate(graph, samples, threads)


def plan_for(graph, samples=None, **settings):
    graph = infer_specs(graph)
    parsed = OptimizerSettings.parse(RECOMMENDED | {key: str(value) for key, value in settings.items()})
    return calibrate(graph, parsed, Samples(samples or random_samples(graph)), 1)


def simulator_for(plan, threads=1):
    """Gives every layer's output."""
    return Simulator(
        build_program(plan, [name for step in plan.steps for name in step.layer.outputs]), threads
    )


def divide_to_even(numerator, shift):
    """numerator / 2^shift to the nearest integer, in integers alone."""
    numerator = numerator << np.maximum(-shift, 0)
    unit = 1 << np.maximum(shift, 0)
    quotient, remainder = np.divmod(numerator, unit)
    return quotient + ((2 * remainder > unit) | ((2 * remainder == unit) & (quotient % 2 == 1)))


def requantize(accumulator, multiplier, shift, stored):
    return np.clip(divide_to_even(accumulator * multiplier, shift) - stored.zero, *stored.limits)


def fit(ratio, bits=8):
    shift = min(31, int(np.floor(np.log2((2**bits - 1) / float(ratio)))))
    return int(float(ratio) * 2**shift + 0.5), shift


def convolve(x, weight, strides=(1, 1), pads=(0, 0, 0, 0), dilations=(1, 1), group=1):
    x = np.pad(x, [(0, 0), (0, 0), (pads[0], pads[2]), (pads[1], pads[3])])
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(weight.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, axis=(2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    parts = zip(np.split(windows, group, axis=1), np.split(weight.astype(np.int64), group), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", part, kernel) for part, kernel in parts], axis=1)


def convolve_transposed(x, weight, strides, pads, output_padding, dilations, group):
    """Each input pixel scatters its kernel. `weight` has the output channel first."""
    sizes = [
        (x.shape[2 + axis] - 1) * strides[axis]
        + (weight.shape[2 + axis] - 1) * dilations[axis]
        + 1
        + output_padding[axis]
        for axis in (0, 1)
    ]
    full = np.zeros((len(x), len(weight), *sizes), np.int64)
    for row, column in product(*map(range, weight.shape[2:])):
        spread = full[:, :, row * dilations[0] :: strides[0], column * dilations[1] :: strides[1]]
        spread[:, :, : x.shape[2], : x.shape[3]] += convolve(
            x, weight[:, :, row, column, None, None], group=group
        )
    return full[:, :, pads[0] : sizes[0] - pads[2], pads[1] : sizes[1] - pads[3]]
