import numpy as np
import pytest
from scipy.signal import lfilter

from npubench.quant.metrics.intervals import RunningMean, SequenceMean


def coverage(kind, memory, shares):
    """How often the interval holds the true mean, over clips of 200 frames."""
    clips = lfilter([1], [1, -memory], np.random.default_rng(0).normal(size=(200, 250)))[:, 50:]
    held = 0
    for clip in clips > 0 if shares else clips:
        mean = kind()
        for value in clip.tolist():
            mean.add(value)
        low, high = mean.share_interval() if shares else mean.interval()
        held += low <= 0.5 * shares <= high
    return held / len(clips)


@pytest.mark.parametrize("shares", [False, True])
def test_a_sequence_s_interval_holds_though_neighbours_are_alike(shares):
    assert coverage(RunningMean, 0.9, shares) < 0.6
    assert coverage(SequenceMean, 0.9, shares) > 0.88
    assert 0.92 < coverage(SequenceMean, 0, shares) < 1
