"""Timing pairs of processes against each other until the answer is clear."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from math import comb
from random import Random
from statistics import median
from time import perf_counter

from npubench.bench.workers.timing import Turn
from npubench.reports.schemas.ab import Pair, answer_for

TakeTurn = Callable[[float], Turn]

# Short turns put both sides under the same load.
_TURN_SECONDS = 0.03
_CALM_ROUNDS = 3
# How long a pair keeps trying for its calm rounds.
_PAIR_SECONDS = 1.0
# A turn whose threads waited for a core longer than this share of it has timed the scheduler.
_MOST_WAITING = 0.1
# Time slices round both sides' times, which can make a slowdown of 10 % look like one of 4 %.
_DISTURBED_MARGIN = 1.25
_MOST_PAIRS = 300
_ODDS = 40


def _convincing(tosses: int, heads: int) -> bool:
    # The mixture's integral over (1/2, 1) is a binomial tail.
    tail = sum(comb(tosses + 1, fewer) for fewer in range(heads + 1))
    return tail >= _ODDS * (tosses + 1) * comb(tosses, heads)


FEWEST_VALUES = next(tosses for tosses in count(1) if _convincing(tosses, tosses))


def anytime_interval(values: Sequence[float]) -> tuple[float, float]:
    """A 95 % confidence sequence for the median of at least `FEWEST_VALUES` independent values.

    It holds however often it is looked at, so a test may stop when it likes. If a value is the median, each
    observation falls above it like a tossed coin. The chance of the tosses under a uniform mixture of coins
    that favour one side, over their chance under a fair one, is a martingale. By Ville's inequality it ever
    reaches 40 with a chance of at most 2.5 %, whatever the observations' distribution.
    """
    ordered, size = sorted(values), len(values)
    assert size >= FEWEST_VALUES
    outside = 0
    while _convincing(size, size - outside - 1):
        outside += 1
    return ordered[outside], ordered[-1 - outside]


def time_pair(old: TakeTurn, new: TakeTurn, random: Random) -> Pair:
    """Time two processes in turns.

    Turns go ABBA from a random start, so that neither drift nor going first favours a side.
    """
    calm: list[tuple[float, float]] = []
    disturbed: list[tuple[float, float]] = []
    old_first, deadline = random.random() < 0.5, perf_counter() + _PAIR_SECONDS
    while len(calm) < _CALM_ROUNDS and (perf_counter() < deadline or not (calm or disturbed)):
        if old_first:
            old_turn, new_turn = old(_TURN_SECONDS), new(_TURN_SECONDS)
        else:
            new_turn, old_turn = new(_TURN_SECONDS), old(_TURN_SECONDS)
        old_first = not old_first
        waited = any(turn.waited_ms > _MOST_WAITING * sum(turn.run_ms) for turn in (old_turn, new_turn))
        (disturbed if waited else calm).append((median(old_turn.run_ms), median(new_turn.run_ms)))
    rounds = calm or disturbed
    return Pair(
        old_ms=median(old_ms for old_ms, _ in rounds),
        new_ms=median(new_ms for _, new_ms in rounds),
        ratio=median(new_ms / old_ms for old_ms, new_ms in rounds),
        disturbed=not calm,
    )


def until_clear(next_pair: Callable[[], Pair], limit: float, seconds: float) -> Iterator[Pair]:
    """Yield pairs until the calm ones' interval lies to one side of `limit`, or the time is up."""
    calm: list[float] = []
    deadline = perf_counter() + seconds
    for number in range(1, _MOST_PAIRS + 1):
        pair = next_pair()
        yield pair
        if not pair.disturbed:
            calm.append(pair.ratio)
        clear = len(calm) >= FEWEST_VALUES and answer_for(anytime_interval(calm), limit) != "inconclusive"
        if clear or (number >= FEWEST_VALUES and perf_counter() >= deadline):
            return


def counted(pairs: Sequence[Pair]) -> Sequence[Pair]:
    """The calm pairs, or all on a machine that never gave enough of those."""
    calm = [pair for pair in pairs if not pair.disturbed]
    return calm if len(calm) >= FEWEST_VALUES else pairs


def ratio_interval(pairs: Sequence[Pair]) -> tuple[float, float]:
    """The 95 % interval of the median ratio, widened if a pair was disturbed."""
    low, high = anytime_interval([pair.ratio for pair in pairs])
    margin = _DISTURBED_MARGIN if any(pair.disturbed for pair in pairs) else 1
    return low / margin, high * margin
