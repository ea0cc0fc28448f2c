import numpy as np
import pytest

from npubench.quant.analysis.meters import Baseline
from npubench.quant.metrics.outputs import distance


@pytest.mark.parametrize("size", [1e-30, 1, 1e25])
@pytest.mark.parametrize(
    "change", [lambda x: x * 1.0001, lambda x: 2 * x, lambda x: x[::-1], lambda x: 0 * x]
)
def test_the_quick_distance_is_the_exact_one(size, change):
    reference = (np.random.default_rng(0).normal(size=70_000) * size).astype(np.float32)
    quick, exact = Baseline(reference).distance(change(reference)), distance(reference, change(reference))
    assert quick.sqnr_db == pytest.approx(exact.sqnr_db, abs=1e-3)
    assert quick.cosine == pytest.approx(exact.cosine, abs=1e-6)


def test_an_infinity_is_an_error_unless_the_reference_has_it_too():
    masked = np.float32([1, -np.inf])
    assert Baseline(masked).distance(masked).mse == 0
    assert np.isnan(Baseline(np.float32([1, 2])).distance(masked).sqnr_db)
