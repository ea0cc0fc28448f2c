"""Every step before the weights' rounding leaves the float model's function as it was."""

from pathlib import Path

import numpy as np
import pytest

from npubench.bench.workload import prepare, resolve_workload
from npubench.models.builder import GraphBuilder
from npubench.models.executor import Executor
from npubench.models.serde import infer_specs
from npubench.quant.targets.noe.network import parse
from npubench.quant.tuning import rewrites
from npubench.quant.tuning.candidate import Design, build, observe_design
from npubench.quant.tuning.clipping import Clip, choose_clip
from npubench.quant.tuning.passes.equalization import centre, equalize
from npubench.quant.tuning.tails import fit_tails, measure_peaks

from support.tuning import feeds, troubled_graph

GOLDEN = sorted((Path(__file__).parents[1] / "noe" / "golden").iterdir())


def rewritten(graph, samples):
    network = rewrites.restate_scalings(rewrites.restate_pools(parse(graph)))
    network = rewrites.restate_swishes(network, measure_peaks(network, samples, 1))
    network, peaks = equalize(*centre(network, measure_peaks(network, samples, 1)))
    before, after = Executor(graph, 1), Executor(network.graph, 1)
    for sample in samples[:2]:
        for name, wanted in before.run(sample).items():
            np.testing.assert_allclose(after.run(sample)[name], wanted, atol=2e-4 * abs(wanted).max())
    return network, peaks


@pytest.mark.parametrize("case", GOLDEN[:20], ids=lambda case: case.name)
def test_golden_graphs_keep_their_function(case):
    workload = prepare(resolve_workload(case / "build.cfg"))
    rewritten(workload.model.graph, [sample.feeds for sample in workload.calibration])


def test_scalings_token_products_and_flat_means_keep_their_function():
    rng, builder = np.random.default_rng(0), GraphBuilder()

    def values(*shape):
        return rng.normal(size=shape).astype(np.float32)

    x = builder.add("Relu", builder.add("Conv", builder.input("x", (1, 3, 16, 16)), values(4, 3, 1, 1)))
    x = builder.add("Add", builder.add("Mul", x, np.float32(0.3)), np.float32(0.2))
    tokens = builder.add(
        "Add", builder.add("MatMul", builder.reshape(x, [1, 4, 256]), values(256, 5)), values(5)
    )
    graph = infer_specs(builder.finish([tokens, builder.reduce("ReduceMean", x, [2, 3], keepdims=False)]))
    network, _ = rewritten(graph, feeds(4, 0))
    assert {"BatchNorm", "ReduceMean"}.isdisjoint(layer.op for layer in network.layers)


def test_channels_come_to_fill_their_range_and_the_peaks_follow():
    samples, graph = feeds(16, 0), troubled_graph()
    network, peaks = rewritten(graph, samples)
    stem = network.layers[0].outputs[0]
    for name, measured in measure_peaks(network, samples, 1).items():
        np.testing.assert_allclose(peaks[name], measured, atol=1e-3 * abs(measured).max())

    def evenness(own):
        reach = own[1].max(axis=0)
        return np.median(reach) / reach.max()

    assert evenness(peaks[stem]) > 1.5 * evenness(measure_peaks(parse(graph), samples, 1)[stem])


@pytest.mark.parametrize("kind", ["percentile", "symmetric", "aciq_gauss"])
def test_a_clip_gets_its_width_from_the_vendors_strategy(kind):
    network = parse(troubled_graph())
    stem = network.layers[0].outputs[0]
    built = build(Design(network, {stem: Clip(kind, 25.5)}), observe_design(network, feeds(4, 0), {stem}, 1))
    assert built.plan.formats[stem].scale == pytest.approx(10, rel=1e-6)


def test_a_range_stops_where_its_reader_saturates():
    builder = GraphBuilder()
    x = builder.add("Conv", builder.input("x", (1, 3, 16, 16)), np.full((2, 3, 1, 1), 20, np.float32))
    network, samples = parse(infer_specs(builder.finish([builder.add("HardSigmoid", x)]))), feeds(8, 0)
    tails = fit_tails(network, measure_peaks(network, samples, 1))[x]
    seen = observe_design(network, samples, {x}, 1)[x]
    assert seen.largest > 50
    assert choose_clip(tails, seen).width == pytest.approx(5, rel=0.1)
