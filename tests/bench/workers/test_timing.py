import numpy as np
import pytest

from npubench.bench.harness.rounds import ROUNDS, Timings, median_interval
from npubench.bench.workers.timing import Stopwatch, timed_run


class Clocked:
    """A session whose runs take `seconds` on a clock of its own, and ten times that at first."""

    def __init__(self, seconds):
        self.seconds, self.now = seconds, 0.0

    def run(self, feeds):
        self.now += self.seconds * (1 if self.now or self.seconds > 1 else 10)
        return {"y": np.ones(2)}

    def stage_ms(self):
        return {}


def timed(seconds, monkeypatch, samples=1):
    """As the harness does: a first run that also answers the first sample, turns, then the other samples."""
    session, timings = Clocked(seconds), Timings(budget=1.0, later_runs=samples - 1)
    monkeypatch.setattr("npubench.bench.workers.timing.perf_counter", lambda: session.now)
    stopwatch = Stopwatch(session, {})
    for index in range(ROUNDS):
        if timings.wants_turn(index):
            timings.add(stopwatch.take_turn(1.0 / ROUNDS))
    for _ in range(samples - 1):
        timings.add_later_run(timed_run(session, {})[1])
    return stopwatch, timings, session.now


def test_the_first_run_is_given_apart(monkeypatch):
    stopwatch, timings, elapsed = timed(0.002, monkeypatch)
    latency = timings.latency("measured")
    assert stopwatch.first_run_ms == pytest.approx(20)
    assert (latency.median_ms, latency.p99_ms, *latency.median_interval_ms) == pytest.approx([2] * 4)
    assert 1.0 < elapsed < 1.1


@pytest.mark.parametrize("kind", ["measured", "simulator"])
@pytest.mark.parametrize(("seconds", "runs", "words"), [(2, 2, "two timed runs"), (80, 1, "one timed run")])
def test_a_slow_backend_runs_few_times_and_says_so(seconds, runs, words, kind, monkeypatch):
    _, timings, elapsed = timed(seconds, monkeypatch)
    latency = timings.latency(kind)
    assert (latency.runs, latency.median_interval_ms, elapsed) == (runs, None, seconds * (runs + 1))
    (finding,) = timings.findings(latency)
    assert (finding.code, words in finding.message) == ("few-runs", True)


def test_a_backend_too_slow_for_ten_rounds_still_gets_an_interval(monkeypatch):
    latency = timed(0.5, monkeypatch)[1].latency("measured")
    assert (latency.runs, latency.median_interval_ms) == (6, (500, 500))


@pytest.mark.parametrize(("samples", "runs"), [(8, 8), (50, ROUNDS)])
def test_a_slow_backend_is_timed_on_the_samples_that_it_must_run_anyway(samples, runs, monkeypatch):
    _, timings, elapsed = timed(2, monkeypatch, samples)
    assert (timings.latency("measured").runs, elapsed) == (runs, 2 * (samples + 1))


def test_a_fast_backend_s_cold_runs_on_the_samples_are_left_out(monkeypatch):
    alone, with_samples = (timed(0.002, monkeypatch, samples)[1].latency("measured") for samples in (1, 8))
    assert alone.runs == with_samples.runs


def test_the_interval_is_that_of_the_sign_test():
    assert median_interval([1, 2, 3, 4, 5]) is None
    assert median_interval([6, 2, 3, 4, 5, 1]) == (1, 6)
    assert median_interval(list(range(1, 11))) == (2, 9)
