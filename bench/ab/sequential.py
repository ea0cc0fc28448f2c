"""An interval for a median that holds however often it is looked at, so a test may stop when it likes.

If a value is the median, each observation falls above it like a tossed coin. The chance of the tosses under
a uniform mixture of coins that favour one side, over their chance under a fair one, is a martingale. By
Ville's inequality it ever reaches 40 with a chance of at most 2.5 %, whatever the observations' distribution.
"""

from collections.abc import Sequence
from itertools import count
from math import comb

_ODDS = 40


def _convincing(tosses: int, heads: int) -> bool:
    # The mixture's integral over (1/2, 1) is a binomial tail.
    tail = sum(comb(tosses + 1, fewer) for fewer in range(heads + 1))
    return tail >= _ODDS * (tosses + 1) * comb(tosses, heads)


FEWEST_VALUES = next(tosses for tosses in count(1) if _convincing(tosses, tosses))


def anytime_interval(values: Sequence[float]) -> tuple[float, float]:
    """95 %, for at least `FEWEST_VALUES` independent values."""
    ordered, size = sorted(values), len(values)
    assert size >= FEWEST_VALUES
    outside = 0
    while _convincing(size, size - outside - 1):
        outside += 1
    return ordered[outside], ordered[-1 - outside]
