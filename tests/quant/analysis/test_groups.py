import numpy as np
import pytest

from npubench.quant.analysis.sensitivity import search


@pytest.mark.parametrize("depth", [10, 65, 500, 20_000])
def test_the_worst_layer_is_found_in_a_number_of_runs_that_does_not_follow_the_depth(depth):
    random = np.random.default_rng(depth)
    losses, culprit, runs = random.random(depth) / depth, int(random.integers(depth)), []
    losses[culprit] = 0.5

    def measure(groups):
        runs.extend(groups)
        return {group: losses[list(group)].sum() for group in groups}

    found = search(range(depth), 64, measure)
    assert max(found, key=found.get) == (culprit,)
    assert sorted(layer for group in found for layer in group) == list(range(depth))
    assert len(runs) <= 96
