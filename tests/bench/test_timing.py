import numpy as np
import pytest

from npubench.bench.rounds import ROUNDS, Timings, median_interval
from npubench.bench.timing import Stopwatch


class Clocked:
    """A session whose runs take `seconds` on a clock of its own, and ten times that at first."""

    def __init__(self, seconds):
        self.seconds, self.now = seconds, 0.0

    def run(self, feeds):
        self.now += self.seconds * (1 if self.now or self.seconds > 1 else 10)
        return {"y": np.ones(2)}

    def stage_ms(self):
        return {}


def timed(seconds, monkeypatch):
    session, timings = Clocked(seconds), Timings()
    monkeypatch.setattr("npubench.bench.timing.perf_counter", lambda: session.now)
    stopwatch = Stopwatch(session, {})
    for index in range(ROUNDS):
        if timings.wants_turn(index, budget=1.0):
            timings.add(stopwatch.take_turn(1.0 / ROUNDS))
    return stopwatch, timings.latency("measured"), session.now


def test_the_first_run_is_given_apart(monkeypatch):
    stopwatch, latency, elapsed = timed(0.002, monkeypatch)
    assert stopwatch.first_run_ms == pytest.approx(20)
    assert (latency.median_ms, latency.p99_ms, *latency.median_interval_ms) == pytest.approx([2] * 4)
    assert 1.0 < elapsed < 1.4


@pytest.mark.parametrize(("seconds", "runs"), [(2, 3), (30, 1)])
def test_a_slow_backend_runs_few_times_and_claims_no_interval(seconds, runs, monkeypatch):
    _, latency, elapsed = timed(seconds, monkeypatch)
    assert (latency.runs, latency.median_interval_ms, elapsed) == (runs, None, seconds * (runs + 1))


def test_a_backend_too_slow_for_ten_rounds_still_gets_an_interval(monkeypatch):
    _, latency, _ = timed(0.5, monkeypatch)
    assert (latency.runs, latency.median_interval_ms) == (6, (500, 500))


def test_the_interval_is_that_of_the_sign_test():
    assert median_interval([1, 2, 3, 4, 5]) is None
    assert median_interval([6, 2, 3, 4, 5, 1]) == (1, 6)
    assert median_interval(list(range(1, 11))) == (2, 9)
