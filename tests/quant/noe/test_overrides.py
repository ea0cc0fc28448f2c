"""Overrides are data, and the exported files alone give their plan."""

import random

import numpy as np
import pytest

from npubench.bench.workload import prepare, resolve_workload
from npubench.errors import InputError
from npubench.models.builder import GraphBuilder
from npubench.models.serde import infer_specs
from npubench.quant.calibration.methods import CalibrationMethod
from npubench.quant.calibration.statistics import Detail
from npubench.quant.core.params import QuantScheme
from npubench.quant.core.plan import Overrides, TensorOverride
from npubench.quant.targets.noe.settings import OptimizerSettings
from npubench.quant.targets.noe.target import NoeQuantTarget

from support.graphs import Samples
from support.noe import calibrate, noe_options, normal, random_samples

CHOICES = [
    TensorOverride(),
    TensorOverride("int16"),
    TensorOverride("float16"),
    TensorOverride(calibration=CalibrationMethod("percentile", 0.731234567891)),
    TensorOverride(calibration=CalibrationMethod("percentile", 2e-5)),
    TensorOverride(calibration=CalibrationMethod("aciq_gauss", 0.8), scheme="symmetric_full_range"),
    TensorOverride(weight_bits=4, weight_scheme=QuantScheme("symmetric_restricted_range")),
]


@pytest.fixture(scope="module")
def observed():
    """Node names that are prefixes of each other or no valid selector, a fused pair, and a Div."""
    builder = GraphBuilder()
    x = builder.add(
        "Conv", builder.input("x", (1, 3, 6, 6)), normal(0, 4, 3, 1, 1), normal(1, 4), name="conv"
    )
    y = builder.add(
        "Conv", builder.add("Relu", x), normal(2, 4, 1, 1, 1), group=4, name="conv1", output="deep"
    )
    y = builder.add("Div", y, normal(3, 1, 4, 6, 6) + 5, name="a<b>:c")
    y = builder.add("Add", builder.add("Mul", y, builder.add("Sigmoid", y)), builder.input("z", (1, 4, 6, 6)))
    graph, target = infer_specs(builder.finish([y])), NoeQuantTarget(OptimizerSettings(exact_ranges=False))
    network, samples = target.fuse(graph), random_samples(graph)
    return target, network, samples, target.observe(network, Samples(samples), 1, Detail.MOMENTS)


def planned(observed, tensors):
    (target, network, _, statistics), overrides = observed, Overrides(tensors)
    return target.plan(network, target.choose_ranges(network, statistics, overrides), overrides)


def test_an_override_reaches_its_layer_and_no_other(observed):
    plan = planned(observed, {"deep": TensorOverride("int16", weight_bits=4)})
    assert [name for name, stored in plan.formats.items() if stored.bits == 16] == ["deep"]
    assert [abs(step.weights.values).max() for step in plan.steps if step.weights] == [127, 7]
    with pytest.raises(InputError, match="no precision int4"):
        planned(observed, {"deep": TensorOverride("int4")})


@pytest.mark.parametrize("seed", range(12))
def test_the_exported_files_give_the_same_plan(observed, tmp_path, seed):
    (target, network, samples, _), choose = observed, random.Random(seed).choice
    plan = planned(observed, {name: choose(CHOICES) for name in network.activations})
    target.export(plan, samples, tmp_path / "tuned.onnx")

    workload = prepare(resolve_workload(tmp_path / "tuned.cfg"))
    settings = noe_options(workload, {"exact_ranges": False}).settings()
    again = calibrate(workload.model.graph, settings, workload.calibration, 1)
    assert again.float_types == plan.float_types
    for name in network.activations:
        assert again.formats[name] == plan.formats[name]
    for found, wanted in zip(again.steps, plan.steps, strict=True):
        assert (found.settings, found.formats) == (wanted.settings, wanted.formats)
        if wanted.weights:
            np.testing.assert_array_equal(found.weights.values, wanted.weights.values)
            np.testing.assert_array_equal(found.weights.bias, wanted.weights.bias)
