"""The fast lowering against plain int64 arithmetic, on seeded layers and on the worst inputs for them."""

import random

import numpy as np
import onnx
import pytest

from npubench.models.builder import GraphBuilder
from npubench.quant.core import sums as sum_kernels
from npubench.quant.core.params import QuantParams
from npubench.quant.targets.noe.rescale import Rescale, float32_factors

from support import noe as rules
from support.noe import normal
from support.vendor_terms import build_program, plan_for, simulator_for

WIDTHS = [
    {},
    {},
    {},
    {"weight_bits": 4},
    {"weight_bits": 12},
    {"activation_bits": 16, "weight_bits": 16, "bias_bits": 48},
]
METHODS = [
    "per_tensor_asymmetric",
    "per_tensor_symmetric_restricted_range",
    "per_tensor_symmetric_full_range",
]


def stored_inputs(stored, shape, seed):
    """Random integers, then all at each limit, then each at one limit or the other."""
    generator, (low, high) = np.random.default_rng(seed), stored.limits
    choices = [generator.integers(low, high + 1, shape), np.full(shape, low), np.full(shape, high)]
    return [values.astype(stored.dtype) for values in (*choices, generator.choice([low, high], shape))]


def linear_result(step, sums, axis=1):
    def per_channel(values):
        return values.reshape(-1, *[1] * (sums.ndim - 1 - axis))

    sums = sums + per_channel(step.weights.bias)
    activation, rescale = step.layer.activation, step.weights.scales.rescale
    if activation and activation.op == "LeakyRelu":
        bits = step.output.bits
        sums = np.where(
            sums < 0, rules.divide_to_even(sums * round(activation.attributes["alpha"] * 2**bits), bits), sums
        )
    elif activation:
        sums = np.maximum(sums.astype(np.float32).astype(np.int64), 0)
    return rules.requantize(sums, per_channel(rescale.multiplier), per_channel(rescale.shift), step.output)


def check_single_input(plan, expected, seed=0):
    (step,), simulator = plan.steps, simulator_for(plan)
    for raw in stored_inputs(plan.formats["x"], plan.network.graph.specs["x"].shape, seed):
        found = simulator.execute({"x": raw})[step.layer.outputs[0]]
        np.testing.assert_array_equal(found, expected(step, raw.astype(np.int64) + step.formats[0].zero))


def finished(builder, result, choose):
    op = choose([None, "Relu", "LeakyRelu"])
    return builder.finish(
        [builder.add(op, result, **({"alpha": 0.1} if op == "LeakyRelu" else {})) if op else result]
    )


@pytest.mark.parametrize("seed", range(40))
def test_convolution(seed):
    choose = random.Random(seed).choice
    channels, size = choose([3, 8, 32, 128]), choose([1, 3, 5])
    group = choose([1, 1, channels, 2 - channels % 2])
    outputs = channels if group == channels else 16
    window = {
        "strides": [choose([1, 2]), 1],
        "pads": [choose([0, size // 2]), 0, size // 2, 0],
        "dilations": [1, choose([1, 2])],
        "group": group,
    }
    weight = normal(seed, outputs, channels // group, size, size) * np.exp(normal(seed, outputs, 1, 1, 1))
    builder = GraphBuilder()
    result = builder.add(
        "Conv", builder.input("x", (choose([1, 2]), channels, 11, 12)), weight, normal(1, outputs), **window
    )
    plan = plan_for(
        finished(builder, result, choose), quantize_method_for_activation=choose(METHODS), **choose(WIDTHS)
    )
    check_single_input(
        plan, lambda step, x: linear_result(step, rules.convolve(x, step.weights.values, **window)), seed
    )


@pytest.mark.parametrize("seed", range(12))
def test_gathered_windows_give_the_sums_of_a_convolution_at_any_rank(monkeypatch, seed):
    choose, rank = random.Random(seed).choice, 1 + seed % 3
    window = {key: [choose([1, 2]) for _ in range(rank)] for key in ("strides", "dilations")}
    window["pads"] = [choose([0, 1, 2]) for _ in range(2 * rank)]
    builder = GraphBuilder()
    weight = normal(seed, 5, 4, *(choose([1, 2, 3]) for _ in range(rank)))
    y = builder.add("Conv", builder.input("x", (2, 4, *(7, 5, 6)[:rank])), weight, **window)
    plan = plan_for(builder.finish([y]), **choose(WIDTHS))
    feeds = {"x": normal(seed, *plan.network.graph.specs["x"].shape)}
    wanted = simulator_for(plan).run(feeds)[y]
    monkeypatch.setattr(sum_kernels, "_FEWEST_GATHERED_CHANNELS", 1)
    assert b"ConvInteger" not in build_program(plan).graph
    np.testing.assert_array_equal(simulator_for(plan).run(feeds)[y], wanted)


@pytest.mark.parametrize("seed", range(16))
def test_transposed_convolution(seed):
    choose = random.Random(seed).choice
    stride, size, group = choose([1, 2, 3]), choose([2, 3, 4]), choose([1, 2])
    window = {
        "strides": [stride, 2],
        "pads": [choose([0, 1]), 0, 1, choose([0, 1])],
        "output_padding": [choose(range(stride)), choose([0, 1])],
        "dilations": [1, choose([1, 2])],
        "group": group,
    }
    builder = GraphBuilder()
    result = builder.add(
        "ConvTranspose",
        builder.input("x", (1, 8, 5, 6)),
        normal(seed, 8, 3, size, 3),
        normal(1, 3 * group),
        **window,
    )
    plan = plan_for(builder.finish([result]), **choose(WIDTHS))
    check_single_input(
        plan, lambda step, x: linear_result(step, rules.convolve_transposed(x, step.weights.values, **window))
    )


@pytest.mark.parametrize("kind", ["depthwise", "pointwise", "3x3", "matrix"])
@pytest.mark.parametrize("depth", [64, 4096])
def test_the_largest_accumulators_do_not_saturate(kind, depth):
    """All 255 by all 127 overflows the 16-bit pair sums of x86 kernels without VNNI, and then float32."""
    builder, size = GraphBuilder(), 1 if kind == "pointwise" else 3
    signs = np.where(np.arange(16) % 2, np.float32(1), np.float32(-1))
    if kind == "matrix":
        result = builder.add(
            "MatMul", builder.input("x", (2, depth)), np.ones((depth, 16), np.float32) * signs
        )
    else:
        group, channels = (16, 16) if kind == "depthwise" else (1, depth)
        weight = np.ones((16, channels // group, size, size), np.float32) * signs[:, None, None, None]
        result = builder.add("Conv", builder.input("x", (1, channels, 4, 4)), weight, group=group)
    graph = builder.finish([result])
    plan = plan_for(graph, [{"x": np.ones(graph.specs["x"].shape, np.float32)}])
    assert abs(plan.steps[0].weights.values).min() == 127
    assert plan.formats["x"].limits == (0, 255)

    def sums(step, x):
        weight = step.weights.values.astype(np.int64)
        return x @ weight.T if kind == "matrix" else rules.convolve(x, weight, group=group)

    check_single_input(plan, lambda step, x: linear_result(step, sums(step, x)))


def test_channels_that_fail_the_float32_proof_are_computed_apart():
    """Every accumulator of every channel occurs, so a single wrong rounding would show."""
    builder = GraphBuilder()
    weight = np.zeros((96, 8, 1, 1), np.float32)
    weight[:, :, 0, 0] = np.linspace(0.45, 1, 96, dtype=np.float32)[:, None] * np.float32(
        [1 / 127, 1, 1, 1, 1, 0, 0, 0]
    )
    weight[3::16] *= 0.6
    graph = builder.finish([builder.add("Conv", builder.input("x", (1, 8, 128, 1021)), weight)])
    plan = plan_for(graph, [{"x": np.ones((1, 8, 128, 1021), np.float32)}])
    operators = {node.op_type for node in onnx.load_from_string(build_program(plan).graph).graph.node}
    assert {"QLinearConv", "MatMulInteger"} <= operators

    x = np.zeros((1, 8, 128, 1021), np.int64)
    x[0, 0] = np.arange(128)[:, None]
    x[0, 1:5] = np.clip(np.arange(1021) - 255 * np.arange(4)[:, None], 0, 255)[:, None]
    (step,) = plan.steps
    found = simulator_for(plan).execute({"x": x.astype(np.uint8)})[graph.outputs[0]]
    np.testing.assert_array_equal(
        found, linear_result(step, rules.convolve(x[:, :5], step.weights.values[:, :5]))
    )


@pytest.mark.parametrize("shift", [15, 17, 18, 19])
def test_a_proved_float32_factor_is_right_for_every_accumulator(shift):
    stored, proved = QuantParams(np.float32(1), 0, 8, signed=False), 0
    for multiplier in range(129, 256, 4):
        accumulators = np.arange(-100, (257 << shift) // multiplier)
        rescale = Rescale(np.array([multiplier]), np.array([shift]))
        factor = float32_factors(rescale, accumulators[:1], accumulators[-1:], stored)
        wanted = rules.requantize(accumulators, multiplier, shift, stored)
        plain = rescale.factor.astype(np.float32)
        found = np.clip(
            np.rint(accumulators.astype(np.float32) * (plain if factor is None else factor)), 0, 255
        )
        assert np.array_equal(found, wanted) == (factor is not None)
        proved += factor is not None
    assert proved == 32 if shift == 15 else proved < 32 or shift == 17


@pytest.mark.parametrize("seed", range(18))
def test_add_sub_and_mul_on_every_pair_of_bytes(seed):
    op, builder = ["Add", "Sub", "Mul"][seed % 3], GraphBuilder()
    graph = builder.finish([builder.add(op, builder.input("a", (256, 256)), builder.input("b", (256, 256)))])
    samples = [{"a": normal(seed, 256, 256) + 1, "b": normal(seed + 99, 256, 256, scale=1.7 ** (seed - 9))}]
    plan = plan_for(graph, samples, quantize_method_for_activation=METHODS[seed // 3 % 3])
    (first, second), out = plan.steps[0].formats, plan.steps[0].output
    a, b = np.meshgrid(*(np.clip(stored.levels, *stored.limits) for stored in (first, second)))
    if op == "Mul":
        sums, ratio = (a + first.zero) * (b + second.zero), out.scale / (first.scale * second.scale)
    else:
        (multiplier_a, shift_a), (multiplier_b, shift_b) = (
            rules.fit(first.scale, 15),
            rules.fit(second.scale, 15),
        )
        shift = max(shift_a, shift_b)
        gains = np.array([multiplier_b << shift - shift_b, multiplier_a << shift - shift_a])
        shrink = max(1, gains.max() / 32767)
        gain_a, gain_b = np.rint(gains / shrink).astype(np.int64) * [1, 1 if op == "Add" else -1]
        sums = (a + first.zero) * gain_a + (b + second.zero) * gain_b
        ratio = shrink * out.scale / (first.scale * second.scale * 2**shift)
    found = simulator_for(plan).execute({"a": a.astype(first.dtype), "b": b.astype(second.dtype)})
    np.testing.assert_array_equal(found[graph.outputs[0]], rules.requantize(sums, *rules.fit(ratio), out))


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("include_pad", [0, 1])
def test_average_pool(bits, include_pad):
    builder, window = GraphBuilder(), {"strides": [2, 1], "pads": [1, 1, 1, 0]}
    result = builder.add(
        "AveragePool",
        builder.input("x", (1, 4, 9, 8)),
        kernel_shape=[3, 3],
        count_include_pad=include_pad,
        **window,
    )

    def expected(step, x):
        ones = np.ones((4, 1, 3, 3), np.int64)
        counts = (
            rules.convolve(np.ones_like(x), ones, group=4, **window) * (1 - include_pad) + 9 * include_pad
        )
        multiplier, shift = np.vectorize(rules.fit)(1 / counts)
        return rules.requantize(rules.convolve(x, ones, group=4, **window), multiplier, shift, step.output)

    check_single_input(plan_for(builder.finish([result]), activation_bits=bits), expected)


@pytest.mark.parametrize("size", [(10, 12), (20, 24), (15, 7), (3, 18)])
def test_bilinear_resize(size):
    builder = GraphBuilder()
    result = builder.add(
        "Resize", builder.input("x", (1, 3, 5, 6)), "", "", np.array([1, 3, *size]), mode="linear"
    )

    def neighbours(index, inside, outside):
        position = (index + 0.5) * inside / outside - 0.5
        before, after = max(int(np.floor(position)), 0), min(int(np.ceil(position)), inside - 1)
        return [(before, 1 - (position - before)), (after, position - before)]

    def expected(step, x):
        raw, total = x - step.output.zero, np.zeros((1, 3, *size), np.int64)
        for row, column in np.ndindex(size):
            for y, down in neighbours(row, 5, size[0]):
                for x, right in neighbours(column, 6, size[1]):
                    total[..., row, column] += raw[..., y, x] * int(np.floor(down * right * 8192 + 0.5))
        return rules.divide_to_even(total, 13)

    check_single_input(plan_for(builder.finish([result])), expected)


def test_the_integers_do_not_depend_on_the_thread_count():
    builder = GraphBuilder()
    x = builder.add(
        "Relu",
        builder.add("Conv", builder.input("x", (1, 16, 48, 48)), normal(0, 64, 16, 3, 3), pads=[1] * 4),
    )
    x = builder.add(
        "InstanceNormalization", builder.add("Conv", x, normal(1, 64, 64, 3, 3)), normal(2, 64), normal(3, 64)
    )
    graph = builder.finish([builder.add("GlobalAveragePool", builder.add("Tanh", x))])
    plan, feeds = plan_for(graph), {"x": normal(9, 1, 16, 48, 48)}
    alone, *others = (simulator_for(plan, threads).run(feeds) for threads in (1, 2, 5))
    for other in others:
        np.testing.assert_equal(other, alone)


def test_channels_computed_apart_stay_in_order_through_the_layers_after():
    builder = GraphBuilder()
    x = builder.add(
        "Conv", builder.input("x", (1, 96, 20, 20)), normal(0, 192, 96, 1, 1) ** 3, normal(1, 192)
    )
    window = {"group": 192, "pads": [2] * 4}
    x = builder.add("Conv", builder.add("Tanh", x), normal(0, 192, 1, 5, 5), normal(2, 192), **window)
    graph = builder.finish([builder.add("Conv", builder.add("Relu", x), normal(0, 64, 192, 1, 1))])
    plan = plan_for(graph, calibration_strategy_for_activation="extrema")
    assert "Concat" in {node.op_type for node in onnx.load_from_string(build_program(plan).graph).graph.node}

    found = {"x": plan.formats["x"].quantize(normal(7, 1, 96, 20, 20))}
    found |= simulator_for(plan).execute(found)
    for step in plan.steps:
        x = found[step.operands[0]]
        if step.weights:
            sums = rules.convolve(
                x.astype(np.int64) + step.formats[0].zero, step.weights.values, **step.layer.attributes
            )
            wanted = linear_result(step, sums)
        else:
            wanted = step.output.quantize(np.tanh(step.formats[0].dequantize(x)))
        np.testing.assert_array_equal(found[step.layer.outputs[0]], wanted)
