from random import Random

import numpy as np
import pytest
from scipy import integrate

from npubench.bench.ab.pairs import (
    FEWEST_VALUES,
    anytime_interval,
    counted,
    ratio_interval,
    time_pair,
    until_clear,
)
from npubench.bench.workers.timing import Turn
from npubench.reports.schemas.ab import answer_for


class Machine:
    """A clock of its own. `slowness` and `busy` are functions of its time."""

    def __init__(self, monkeypatch, slowness=lambda now: 1, busy=lambda now: False, luck=0.01):
        self.now, self.random = 0.0, Random(0)
        self.slowness, self.busy, self.luck = slowness, busy, luck
        monkeypatch.setattr("npubench.bench.ab.pairs.perf_counter", lambda: self.now)

    def process(self, ms):
        ms *= self.random.lognormvariate(0, self.luck)

        def take_turn(seconds):
            self.now += seconds
            run_ms = ms * self.slowness(self.now)
            # Waiting for a time slice hides most of a difference.
            waited_ms = 20.0 if self.busy(self.now) else 0.0
            return Turn([run_ms + waited_ms], {}, 0.0, waited_ms)

        return take_turn

    def gate(self, ratio):
        pairs = list(
            until_clear(lambda: time_pair(self.process(5), self.process(5 * ratio), self.random), 1.05, 24)
        )
        return answer_for(ratio_interval(counted(pairs)), 1.05), len(pairs)


@pytest.mark.parametrize(("ratio", "answer"), [(0.5, "pass"), (1, "pass"), (1.1, "fail")])
def test_a_clear_answer_comes_after_the_fewest_pairs(ratio, answer, monkeypatch):
    assert Machine(monkeypatch).gate(ratio) == (answer, 8)


@pytest.mark.parametrize("period", [0.4, 1.5, 7])
@pytest.mark.parametrize(("ratio", "answer"), [(1, "pass"), (1.1, "fail")])
def test_a_clock_that_keeps_halving_its_speed_changes_no_answer(period, ratio, answer, monkeypatch):
    machine = Machine(monkeypatch, slowness=lambda now: 1 + now // period % 2)
    assert {machine.gate(ratio)[0] for _ in range(20)} == {answer}


def test_turns_that_waited_for_a_core_do_not_hide_a_slowdown(monkeypatch):
    assert Machine(monkeypatch, busy=lambda now: now % 4 < 3).gate(1.1)[0] == "fail"


@pytest.mark.parametrize(("ratio", "answer"), [(1, "inconclusive"), (1.1, "inconclusive"), (4, "fail")])
def test_a_machine_that_is_always_busy_shows_only_a_gross_change(ratio, answer, monkeypatch):
    assert Machine(monkeypatch, busy=lambda now: True).gate(ratio)[0] == answer


def test_processes_that_differ_widely_are_inconclusive_when_the_time_is_up(monkeypatch):
    machine = Machine(monkeypatch, luck=1)
    assert machine.gate(1)[0] == "inconclusive"
    assert 24 <= machine.now < 25


@pytest.mark.parametrize("size", [FEWEST_VALUES, 12, 25, 60])
def test_the_interval_ends_where_the_mixture_s_odds_reach_40(size):
    def odds(heads):
        return integrate.quad(lambda p: 2 * (2 * p) ** heads * (2 - 2 * p) ** (size - heads), 0.5, 1)[0]

    low, high = anytime_interval(range(size))
    assert odds(size - low) >= 40 > odds(size - low - 1)
    assert high == size - 1 - low


def test_looking_after_every_value_misses_the_median_at_most_one_time_in_twenty():
    values = np.random.default_rng(0).standard_cauchy((4000, 60))
    below = np.cumsum(values < 0, axis=1)
    missed = np.zeros(len(values), bool)
    for size in range(FEWEST_VALUES, 61):
        outside = anytime_interval(range(size))[0]
        missed |= np.minimum(below[:, size - 1], size - below[:, size - 1]) <= outside
    assert 0.005 < missed.mean() <= 0.05
