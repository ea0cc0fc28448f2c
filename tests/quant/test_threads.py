from threading import Event

import pytest

from npubench.quant.threads import map_in_order, prefetch


def test_samples_are_read_only_a_little_ahead():
    read = []
    items = (read.append(index) or index for index in range(1000))
    ahead = [len(read) - done for done in map_in_order(lambda index: index, items, 2)]
    assert (len(ahead), max(ahead)) == (1000, 3)


def test_prefetch_starts_at_once_and_raises_where_it_is_awaited():
    started, failing = Event(), prefetch(int, "x")
    prefetch(started.set)
    assert started.wait(30)
    assert prefetch(int, "11", base=2)() == 3
    with pytest.raises(ValueError, match="invalid literal"):
        failing()
