"""ncnn's built-in devices against benchncnn's published timings, through the script that fits them."""

from importlib import import_module
from pathlib import Path

import pytest

from npubench.quant.cost.device import NCNN_FOLDER, device_names
from npubench.quant.cost.ncnn.benchmarks import benchmark_works
from npubench.quant.cost.ncnn.device import load_ncnn_device
from npubench.quant.cost.ncnn.layers import layer_work
from npubench.quant.targets.ncnn.param import NcnnLayer


@pytest.fixture(scope="module")
def script():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[3] / "scripts" / "cost_model")
        return import_module("fit_ncnn")


@pytest.fixture(scope="module")
def fits(script):
    return {result.device.name: (result, timings) for result, timings, _ in script.fit_built_in()}


@pytest.mark.parametrize("name", device_names(NCNN_FOLDER))
def test_left_out_families(script, fits, name):
    (result, timings), shipped = fits[name], load_ncnn_device(name)
    known = shipped.evidence
    assert len(timings) == known.timings >= 23
    assert script.median_error(timings, result.left_out_ms) <= (0.35 if name == "OrionO6-GPU" else 0.2)
    assert script.held(timings, result.left_out_ms, known.low, known.high) >= 0.8 * len(timings)
    assert dict(shipped.parameters) == pytest.approx(dict(result.device.parameters), rel=0.03)


def test_eight_threads_estimated_from_one_on_a_machine_that_was_never_fitted(script):
    timings, ms = script.eight_threads_from_one("Cobalt100")
    known = load_ncnn_device("OrionO6").evidence.widened()
    assert script.held(timings, ms, known.low, known.high) >= 0.8 * len(timings)


def test_the_stored_statistics_are_those_of_todays_layers():
    stem = NcnnLayer("Convolution", "", ["x"], ["y"], {"0": "64", "1": "3", "4": "1", "6": "1728", "9": "1"})
    works = benchmark_works()["vgg16"]
    assert works[0] == layer_work(stem, {"x": (1, 3, 224, 224), "y": (1, 64, 224, 224)})
    # VGG-16's well-known count.
    assert sum(work.macs for work in works) == 15_470_264_320
