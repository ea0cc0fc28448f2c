import numpy as np
import pytest

from npubench.models.builder import GraphBuilder
from npubench.models.executor import Executor
from npubench.models.serde import infer_specs
from npubench.quant.targets.noe import float_pass
from npubench.quant.targets.noe.network import parse

from support.noe import plan_for


def whole_numbers(random, shape):
    """Float32 sums of these are exact, in any order."""
    return random.integers(-8, 9, shape).astype(np.float32)


def check(builder, y, feeds):
    graph = infer_specs(builder.finish([y]))
    found = dict(float_pass.FloatPass(parse(graph))(feeds, 2))
    np.testing.assert_array_equal(found[y], Executor(graph, threads=1).run(feeds)[y])


@pytest.mark.parametrize("band", [150, 1 << 20])
@pytest.mark.parametrize("seed", range(30))
def test_a_convolution_has_the_same_sums_whole_and_in_bands(monkeypatch, seed, band):
    monkeypatch.setattr(float_pass, "_VALUES_IN_A_BAND", band)
    monkeypatch.setattr(float_pass, "_FEWEST_POSITIONS", 1)
    random, builder = np.random.default_rng(seed), GraphBuilder()
    rank, groups = 1 + seed % 3, int(random.choice([1, 2, 4]))
    kernel, strides, dilations = (random.integers(1, top, rank).tolist() for top in (4, 3, 3))
    shape = (1 + seed % 2, 4, *random.integers(5, 8, rank).tolist())
    y = builder.add(
        "Conv",
        builder.input("x", shape),
        whole_numbers(random, (8, 4 // groups, *kernel)),
        whole_numbers(random, 8),
        group=groups,
        strides=strides,
        dilations=dilations,
        pads=random.integers(0, 3, 2 * rank).tolist(),
    )
    check(builder, y, {"x": whole_numbers(random, shape)})


def test_a_bilinear_resize_in_bands(monkeypatch):
    monkeypatch.setattr(float_pass, "_VALUES_RESIZED_AT_ONCE", 100)
    builder, shape = GraphBuilder(), (1, 3, 5, 4)
    y = builder.add("Resize", builder.input("x", shape), "", np.float32([1, 1, 2, 2]), mode="linear")
    check(builder, y, {"x": whole_numbers(np.random.default_rng(0), shape)})


def test_a_sum_that_float32_would_lose_is_kept_from_one_convolution_to_the_next():
    builder, ones = GraphBuilder(), np.ones((1, 2, 1, 1), np.float32)
    total = builder.add("Conv", builder.input("x", (1, 2, 1, 1)), ones)
    y = builder.add("Conv", total, ones[:, :1], np.float32([-(2**25)]))
    run = float_pass.FloatPass(parse(infer_specs(builder.finish([y]))))
    found = dict(run({"x": np.float32([2**25, 1]).reshape(1, 2, 1, 1)}, 1))
    assert (found[total].item(), found[y].item()) == (2**25, 1)


def test_a_nan_in_calibration_leaves_the_range_of_the_other_values():
    builder = GraphBuilder()
    graph = builder.finish([builder.add("Sqrt", builder.input("x", (1, 3)), output="y")])
    plan = plan_for(graph, [{"x": np.float32([[4, -1, 9]])}])
    assert (plan.ranges["y"].high, plan.float_types) == (3, {})
