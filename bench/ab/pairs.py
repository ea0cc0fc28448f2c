"""Timing pairs of processes against each other until the answer is clear."""

from collections.abc import Callable, Iterator
from random import Random
from statistics import median
from time import perf_counter

from npubench.bench.ab.record import Pair, answer_for
from npubench.bench.ab.sequential import FEWEST_VALUES, anytime_interval

#: Takes a turn of so many seconds, and gives its median milliseconds.
TakeTurn = Callable[[float], float]

# Short turns put both sides under the same load, and many give the median something to work on.
_TURN_SECONDS = 0.035
_PAIR_SECONDS = 0.45
_MOST_PAIRS = 300


def time_pair(old: TakeTurn, new: TakeTurn, random: Random) -> Pair:
    """Turns go ABBA from a random start, so that neither drift nor going first favours a side."""
    turns: list[tuple[float, float]] = []
    old_first, deadline = random.random() < 0.5, perf_counter() + _PAIR_SECONDS
    while not turns or perf_counter() < deadline:
        if old_first:
            old_ms, new_ms = old(_TURN_SECONDS), new(_TURN_SECONDS)
        else:
            new_ms, old_ms = new(_TURN_SECONDS), old(_TURN_SECONDS)
        turns.append((old_ms, new_ms))
        old_first = not old_first
    return Pair(
        old_ms=median(old_ms for old_ms, _ in turns),
        new_ms=median(new_ms for _, new_ms in turns),
        ratio=median(new_ms / old_ms for old_ms, new_ms in turns),
    )


def until_clear(next_pair: Callable[[], Pair], limit: float, seconds: float) -> Iterator[Pair]:
    """Stop when the ratio's interval lies to one side of `limit`, or when the time is up."""
    ratios: list[float] = []
    deadline = perf_counter() + seconds
    while len(ratios) < _MOST_PAIRS:
        pair = next_pair()
        yield pair
        ratios.append(pair.ratio)
        if len(ratios) >= FEWEST_VALUES:
            clear = answer_for(anytime_interval(ratios), limit) != "inconclusive"
            if clear or perf_counter() >= deadline:
                return
