"""Running work ahead on other threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_in_order(
    function: Callable[[_Item], _Result], items: Iterable[_Item], workers: int
) -> Iterator[_Result]:
    """Like `Executor.map`, but reading `items` only as far ahead as the workers need."""
    pending: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def prefetch(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **keywords: _Arguments.kwargs
) -> Callable[[], _Result]:
    """Start a call on a thread of its own, and return a function that waits for its result."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **keywords)
    pool.shutdown(wait=False)
    return future.result
