import numpy as np
import pytest

from npubench.quant.analysis.meters import Profile


@pytest.mark.parametrize("side", [5, 151])
def test_counts_and_levels_of_small_and_large_tensors(side):
    values = np.random.default_rng(0).integers(0, 65, (1, 3, side, side)).astype(np.float32)
    values[:, 1] = 0
    profile = Profile(0, 64)
    profile.add(values)
    np.testing.assert_array_equal(profile.counts, np.histogram(values, 64, (0, 64))[0])
    wanted = sorted(np.sqrt(plane[plane > 0]).mean() ** 2 for plane in values[0, ::2])
    assert profile.levels() == pytest.approx(wanted, rel=1e-4)
