"""Finding uses of a buffer or a model that nothing orders against a stream's tasks."""

from typing import NamedTuple

from npubench.backends.ascend.runtime.diagnostics import Call
from npubench.backends.ascend.runtime.streams import AclStream


class Use(NamedTuple):
    """A task's reading or writing of a range of bytes."""

    stream: AclStream
    start: int
    end: int
    writes: bool


class Uses:
    """The queued uses of one thing that the program has not yet waited for."""

    def __init__(self) -> None:
        self._latest: dict[Use, tuple[int, Call]] = {}

    def add(self, use: Use, task: int, call: Call) -> None:
        self._latest[use] = (task, call)

    def conflict(
        self, start: int, end: int, writes: bool, ordered_by: AclStream | None
    ) -> tuple[Use, Call] | None:
        """A use that may overlap this one in time and place, where either of them writes."""
        for use, (task, call) in list(self._latest.items()):
            if task <= use.stream.observed:
                self._latest.pop(use, None)
            elif ordered_by and task <= ordered_by.clock.get(use.stream, 0):
                continue
            elif (writes or use.writes) and use.start < end and start < use.end:
                return use, call
        return None
