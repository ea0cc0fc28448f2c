from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from npubench.models.data.synthetic import RandomDataset
from npubench.models.executor import Executor
from npubench.models.serde import infer_specs
from npubench.models.zoo.mobilenet import mobilenetv2, mobilenetv3
from npubench.models.zoo.resnet import RESNET18, RESNET50, resnet
from npubench.models.zoo.rvm import RVM_RESNET50, rvm
from npubench.models.zoo.stargan import stargan
from npubench.models.zoo.weights import SeededWeights, StoredWeights, Weights


class Zeros(Weights):
    def linear(self, path, shape, norm, gain):
        return np.zeros(shape, np.float32), np.zeros(shape[0], np.float32)


HEAD = {"GlobalAveragePool": 1, "Flatten": 1, "Gemm": 1}


# The counts are those of timm's models as PyTorch exports them.
@pytest.mark.parametrize(
    ("build", "operators", "parameters"),
    [
        (partial(resnet, RESNET18), {"Conv": 20, "Relu": 17, "Add": 8, "MaxPool": 1}, 11_684_712),
        (partial(resnet, RESNET50), {"Conv": 53, "Relu": 49, "Add": 16, "MaxPool": 1}, 25_530_472),
        (mobilenetv2, {"Conv": 52, "Clip": 35, "Add": 10}, 3_487_816),
        (
            mobilenetv3,
            {"Conv": 63, "HardSigmoid": 29, "Mul": 29, "Relu": 19, "Add": 10, "ReduceMean": 8},
            5_470_832,
        ),
    ],
)
def test_classifiers_have_timms_layers(build, operators, parameters):
    graph = build(Zeros())
    assert Counter(node.op for node in graph.nodes) == operators | HEAD
    assert sum(value.size for value in graph.constants.values() if value.ndim) == parameters


def test_rvm_resnet50_has_the_published_interface():
    graph = infer_specs(rvm(RVM_RESNET50, Zeros()))
    states = [(1, 16, 256, 256), (1, 32, 128, 128), (1, 64, 64, 64), (1, 128, 32, 32)]
    assert [spec.shape for spec in graph.input_specs] == [(1, 3, 512, 512), *states]
    assert [graph.specs[name].shape for name in graph.outputs] == [
        (1, 3, 512, 512),
        (1, 1, 512, 512),
        *states,
    ]


@pytest.mark.parametrize("build", [partial(rvm, replace(RVM_RESNET50, size=64)), stargan])
def test_untrained_outputs_neither_die_nor_saturate(build):
    graph = build(SeededWeights())
    for output in Executor(graph, 1).run(next(iter(RandomDataset(graph.input_specs))).feeds).values():
        assert output.std() > 0.02
        assert np.mean(np.abs(output) > 0.99) < 0.2


def test_a_batch_norm_is_folded_into_its_layer():
    values = {
        "c.weight": [[[[3]]]],
        "n.weight": [4],
        "n.bias": [1],
        "n.running_mean": [5],
        "n.running_var": [4],
    }
    weights = StoredWeights({name: np.array(value, np.float32) for name, value in values.items()})
    kernel, bias = weights.linear("c", (1, 1, 1, 1), "n", 1.0)
    assert (kernel.item(), bias.item()) == pytest.approx((6, -9), rel=1e-5)
