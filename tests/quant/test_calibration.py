import numpy as np
import pytest

from npubench.models.builder import GraphBuilder
from npubench.models.serde import infer_specs
from npubench.quant.calibration.methods import CalibrationMethod
from npubench.quant.calibration.observers import ObserverSettings, gather_statistics
from npubench.quant.calibration.statistics import Detail, summarise

from support.graphs import Samples
from support.noe import normal


def span(strategy, values, symmetric=False):
    parsed = CalibrationMethod.parse(strategy)
    return [end.item() for end in parsed.ranges(summarise(values[None], parsed.detail), 8, symmetric)]


@pytest.mark.parametrize(
    ("strategy", "wanted"),
    [
        ("mean", [-100, 50]),
        ("extrema", [-100, 50]),
        ("0.5percentile", [-50, 25]),
        ("3std", [-3.09, 3.09]),
        ("aciq_gauss", [-4.04, 4.04]),
        ("0.5aciq_gauss", [-4.04, 0]),
        ("aciq_laplace", [-7.9, 7.9]),
    ],
)
def test_strategies_on_normal_values_with_an_outlier_in_each_tail(strategy, wanted):
    values = np.append(normal(0, 200_000), np.float32([-100, 50]))
    assert span(strategy, values) == pytest.approx(wanted, abs=0.03)


def test_kld_cuts_both_tails_and_keeps_the_body():
    low, high = span("kld", np.append(normal(0, 4096), np.float32([-100, 100])))
    assert -30 < low < -3.5
    assert 3.5 < high < 30


@pytest.mark.parametrize("strategy", ["mean", "2std", "aciq_laplace", "kld"])
def test_ranges_contain_zero_even_for_constant_data(strategy):
    assert span(strategy, np.full(500, 2, np.float32)) == [0, 2]


def test_kld_leaves_a_mask_its_whole_range():
    lowest = np.finfo(np.float32).min
    with np.errstate(all="ignore"):
        assert span("kld", np.float32([lowest, 0, 1])) == [lowest, 1]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("detail", [Detail.EXTREMES, Detail.HISTOGRAM])
def test_batches_are_averaged_in_order_and_a_short_one_counts_in_full(threads, detail):
    builder = GraphBuilder()
    graph = infer_specs(builder.finish([builder.add("Neg", builder.input("x", (1, 300)), output="y")]))
    data = normal(0, 7, 300) * np.arange(1, 8, dtype=np.float32)[:, None] + 1
    seen = gather_statistics(
        graph, {"y": ObserverSettings(detail, 0.75)}, Samples({"x": x[None]} for x in data), 3, threads
    )["y"]

    def averaged(measure):
        first, second, third = (measure(-data[start : start + 3]) for start in (0, 3, 6))
        return pytest.approx(0.75 * (0.75 * first + 0.25 * second) + 0.25 * third, rel=1e-5)

    assert (seen.smallest[0], seen.largest[0]) == (-data.max(), -data.min())
    assert (seen.low[0], seen.high[0]) == (averaged(np.min), averaged(np.max))
    if detail:
        assert (seen.mean[0], seen.std[0]) == (averaged(np.mean), averaged(lambda x: x.std(ddof=1)))
        assert seen.deviation[0] == averaged(lambda x: abs(x - x.mean()).mean())
        assert seen.histogram[0].reshape(4, -1).sum(axis=1) == averaged(lambda x: np.histogram(x, 4)[0])
