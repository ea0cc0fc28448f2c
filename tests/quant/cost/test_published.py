"""The built-in devices against the published timings, through the script that fits them."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from npubench.quant.cost.device import load_device
from npubench.quant.cost.evidence import error_range
from npubench.quant.cost.layers import kernels

from support.costs import conv, network
from support.shared import SHARED_DATA, needs_shared

TABLE = SHARED_DATA / "ascend-latency.csv"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "scripts" / "cost_model")
    return import_module("fit")


@needs_shared
@pytest.mark.parametrize(("name", "rows"), [("Ascend310", 27), ("Ascend310P3", 46)])
def test_left_out_families(script, name, rows):
    result, timings = script.fit_built_in(name, TABLE)
    known, error = result.device.evidence, script.median_error(timings, result.left_out_ms)
    assert len(timings) == rows
    assert error <= min(0.2, script.median_error(timings, script.linear_left_out_ms(timings)) / 2)
    assert script.held(timings, result.left_out_ms, known.low, known.high) >= 0.8 * rows
    assert known.high <= 2.5 * known.low
    assert dict(load_device(name).parameters) == pytest.approx(dict(result.device.parameters), rel=0.02)


def test_the_cix_file_is_what_the_script_fits(script):
    result, _ = script.fit_built_in("CixP1", TABLE)
    assert dict(load_device("CixP1").parameters) == pytest.approx(dict(result.device.parameters), rel=0.02)


def test_architectures_that_were_never_fitted(script):
    device = load_device("Ascend310P3")
    timings = script.unseen_timings(device)
    ms = np.array([timing.demand.ms(device.parameters).sum() for timing in timings])
    assert script.median_error(timings, ms) <= 0.2
    assert script.held(timings, ms, device.evidence.low, device.evidence.high) >= 0.8 * len(timings)


@pytest.mark.usefixtures("script")
def test_the_stored_statistics_are_those_of_todays_layers():
    def stem(net, x):
        x = net.add("Relu", net.add("Conv", x, *weights, pads=[3] * 4, strides=[2, 2]))
        return conv(net, net.add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]), 64, 64)

    weights = np.ones((64, 3, 7, 7), np.float32), np.ones(64, np.float32)
    works = [kernel.work for kernel in kernels(network(stem, (1, 3, 224, 224)))]
    assert works[:4] == import_module("layer_statistics").read_works()["resnet18"][:4]


def test_the_range_leaves_out_the_wildest_and_has_a_floor():
    assert error_range(np.array([0.5, *[1.0] * 15, 2.0, 9, 9, 9])) == (0.5, 2.0)
    low, high = error_range(np.ones(20))
    assert (low * high, high / low) == pytest.approx((1, 2.45))
