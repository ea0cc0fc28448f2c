"""A small network with every trouble that tuning treats."""

import numpy as np

from npubench.models.builder import GraphBuilder
from npubench.models.serde import infer_specs
from npubench.quant.targets.noe.settings import RECOMMENDED, OptimizerSettings
from npubench.quant.targets.noe.target import NoeQuantTarget
from npubench.quant.targets.noe.tuning import NoeTuner
from npubench.quant.tuning.scoring import Goal
from npubench.quant.tuning.trials import TuningData
from npubench.quant.tuning.tuner import Budget, TuningJob

SHAPE = (1, 3, 16, 16)


def troubled_graph(seed=0):
    """Channels of very different ranges around a hard-swish, a residual, a Relu6, a gate and a Concat; a dead
    channel; and node names that are prefixes of each other."""
    rng, builder = np.random.default_rng(seed), GraphBuilder()
    names = (f"conv{'1' * length}" for length in range(20))

    def uneven(channels):
        return 10 ** rng.uniform(-1.2, 0.6, channels)

    def conv(x, before, after, kernel=1, group=1):
        weight = rng.normal(size=(len(after), len(before) // group, kernel, kernel))
        weight *= after[:, None, None, None] / np.sqrt(weight[0].size)
        weight /= before[:, None, None, None] if group > 1 else before[:, None, None]
        bias = rng.normal(size=len(after)) * after / 2
        operands = weight.astype(np.float32), bias.astype(np.float32)
        options = {"group": group, "kernel_shape": [kernel] * 2, "pads": [kernel // 2] * 4}
        return builder.add("Conv", x, *operands, name=next(names), **options)

    stream, wide, even = uneven(8), uneven(16), np.ones(16)
    x = conv(builder.input("x", SHAPE), np.ones(3), 4 * stream, 3)
    x = builder.add("Mul", x, builder.add("HardSigmoid", x, alpha=1 / 6, beta=0.5))
    y = builder.add("Relu", conv(x, 4 * stream, np.where(np.arange(16) == 3, 1e-7, wide)))
    y = builder.add("Clip", conv(y, wide, even, 3, 16), np.float32(0), np.float32(6))
    gate = builder.add("Sigmoid", conv(builder.add("GlobalAveragePool", y), even, even))
    y = builder.add("Add", x, conv(builder.add("Mul", y, gate), even, stream))
    y = builder.add("Concat", y, builder.add("Relu", conv(y, 4 * stream, stream)), axis=1)
    y = builder.add("Relu", conv(conv(y, np.append(4 * stream, stream), wide), wide, even))
    y = builder.add("Flatten", builder.add("GlobalAveragePool", y))
    builder.add("Gemm", y, rng.normal(size=(16, 10)).astype(np.float32), name="fc", output="scores")
    return infer_specs(builder.finish(["scores"]))


def images(count, seed):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(count, *SHAPE[1:])) / 2 + rng.normal(size=(count, 3, 1, 1)) / 2).astype(
        np.float32
    )


def feeds(count, seed):
    return [{"x": image[None]} for image in images(count, seed)]


def job_for(graph, samples, states=()):
    return TuningJob(graph, graph, samples, states, Goal(), Budget(1000), 1, lambda *_: None)


def noe_tuner():
    return NoeTuner(NoeQuantTarget(OptimizerSettings.parse(RECOMMENDED)))


def begun(graph, samples):
    """The data that the first pass is given."""
    data = TuningData(job_for(graph, samples), noe_tuner())
    data.begin()
    return data
