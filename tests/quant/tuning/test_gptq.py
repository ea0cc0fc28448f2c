from dataclasses import replace

import numpy as np
import pytest

from npubench.quant.targets.noe.settings import RECOMMENDED, OptimizerSettings
from npubench.quant.targets.noe.tuning import NoeWeightRounding
from npubench.quant.targets.noe.weights import choose_scales
from npubench.quant.tuning import gptq
from npubench.quant.tuning.gptq import LayerData, round_weights

SETTINGS = OptimizerSettings.parse(RECOMMENDED).base


def snap(ratio):
    """The Cix NPU's scales. The least is `ratio` times 1e-6 / 127."""
    return lambda wanted: NoeWeightRounding().snap_scales(wanted, np.zeros(1), ratio)


def correlated(rng, groups, width, rows=2000):
    shared = rng.normal(size=(groups, width, 3)) @ rng.normal(size=(groups, 3, rows))
    return (40 + 20 * shared + rng.normal(size=(groups, width, rows))).astype(np.float32)


def error(rounded, weights, inputs, errors=0):
    given = (rounded.integers * rounded.scales - weights) @ inputs + rounded.bias_correction[..., None]
    return np.mean((given - errors) ** 2)


@pytest.mark.parametrize("drift", [1, 1 + 2e-6, 1 - 2e-6])
def test_the_vendor_finds_the_chosen_integers_and_multipliers_even_with_dead_channels(drift):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(1, 600, 12)) * 10 ** rng.uniform(-9, 0, (1, 600, 1))
    weights[0, 0] = 0
    assert choose_scales(weights[0].astype(np.float32), 1, np.float32(1), np.float32(1), SETTINGS).pooled
    rounded = round_weights(weights, None, snap(1.27))
    written = (rounded.integers * rounded.scales)[0].astype(np.float32)
    scales = choose_scales(written, 1, np.float32(1), np.float32(drift), SETTINGS)
    assert not scales.pooled
    np.testing.assert_array_equal(scales.rescale.factor, rounded.scales.ravel())
    np.testing.assert_array_equal(np.rint(written * scales.reciprocal[:, None]), rounded.integers[0])


@pytest.mark.parametrize(("shape", "block"), [((1, 8, 150), 1536), ((1, 8, 150), 50), ((20, 1, 25), 1536)])
def test_compensated_rounding_beats_the_nearest_integers(shape, block, monkeypatch):
    monkeypatch.setattr(gptq, "_BLOCK", block)
    rng = np.random.default_rng(1)
    weights, inputs = rng.normal(size=shape).astype(np.float32), correlated(rng, shape[0], shape[2], 4000)
    seen, unseen = inputs[..., :2000], inputs[..., 2000:]
    rounded = round_weights(weights, LayerData(seen, np.zeros((*shape[:2], 2000), np.float32)), snap(0))
    nearest = round_weights(weights, None, snap(0))
    assert error(rounded, weights, unseen) < error(nearest, weights, unseen) / 8
    np.testing.assert_array_equal(abs(rounded.integers).max(axis=2), 127)


def test_an_earlier_layers_gain_and_offset_errors_are_made_good():
    rng = np.random.default_rng(2)
    weights, inputs = rng.normal(size=(1, 8, 20)).astype(np.float32), correlated(rng, 1, 20)
    errors = 0.03 * weights @ inputs + 5
    rounded = round_weights(weights, LayerData(inputs.copy(), errors.copy()), snap(0))
    assert error(rounded, weights, inputs, errors) < np.mean(errors**2) / 200
    assert error(replace(rounded, bias_correction=0 * rounded.bias_correction), weights, inputs, errors) > 10
