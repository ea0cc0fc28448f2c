"""Contexts, their streams, and events."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

from npubench.backends.ascend.runtime.diagnostics import Call
from npubench.backends.ascend.runtime.handles import Resource
from npubench.backends.ascend.runtime.status import AclError, Status

#: For each stream, how many of its tasks are certain to have finished at some point of the program.
Clock = dict["AclStream", int]


@dataclass(eq=False)
class Context(Resource):
    """A context on a device, with its default stream."""

    noun = "context"
    invalid = Status.RT_CONTEXT_NULL
    device: int
    alive: bool = True
    default_stream: "AclStream" = field(init=False)

    def __post_init__(self) -> None:
        self.default_stream = AclStream(self, implicit=True)


@dataclass(eq=False)
class AclStream(Resource):
    """A queue of tasks.

    Tasks run in order on a thread of the stream's own.

    `clock` is what must finish before the next task starts. `observed` is how many tasks the program has
    waited for, which unlike the number finished does not depend on timing.
    """

    noun = "stream"
    invalid = Status.RT_STREAM_CONTEXT
    context: Context = field(repr=False)
    observed: int = 0
    subscriber: int | None = None
    blocking_callbacks: int = 0

    def __post_init__(self) -> None:
        self.clock: Clock = {self: 0}
        self._tasks: SimpleQueue[tuple[Callable[[], object], Call] | None] = SimpleQueue()
        self._changed = threading.Condition()
        self._finished = 0
        self._failure: AclError | None = None
        self._worker: threading.Thread | None = None

    def submit(self, task: Callable[[], object], call: Call) -> Clock:
        """Queue `task`, and return the clock at its end."""
        with self._changed:
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, name="acl-stream", daemon=True)
                self._worker.start()
            self.clock[self] += 1
            self._tasks.put((task, call))
            return dict(self.clock)

    def follow(self, clock: Clock) -> None:
        with self._changed:
            for stream, tasks in clock.items():
                self.clock[stream] = max(self.clock.get(stream, 0), tasks)

    def synchronize(self) -> None:
        if self.blocking_callbacks and self.subscriber == threading.get_ident():
            raise AclError(
                Status.RT_THREAD_SUBSCRIBE,
                "deadlock",
                "this would wait for ever: the stream waits for a callback that only this thread can run.",
            )
        with self._changed:
            clock = dict(self.clock)
            self._changed.wait_for(lambda: self._finished >= clock[self])
            failure, self._failure = self._failure, None
        observe(clock)
        if failure:
            raise failure

    def close(self) -> None:
        """Finish the queued tasks. Callbacks that have not started are dropped."""
        self.subscriber = None
        if self._worker:
            self._tasks.put(None)
            self._worker.join()
            self._worker = None
        observe(self.clock)

    def _work(self) -> None:
        while self._run(self._tasks.get()):
            with self._changed:
                self._finished += 1
                self._changed.notify_all()

    def _run(self, entry: tuple[Callable[[], object], Call] | None) -> bool:
        if entry is None:
            return False
        task, call = entry
        try:
            task()
        except Exception as error:  # noqa: BLE001 - the stream must go on, or every later wait would hang
            status = error.status if isinstance(error, AclError) else Status.INTERNAL_ERROR
            message = f"{call.function} at {call.site} failed: {error}"
            self._failure = self._failure or AclError(status, "task-failed", message)
        return True


def observe(clock: Clock) -> None:
    """The program now knows that these tasks have finished."""
    for stream, tasks in clock.items():
        stream.observed = max(stream.observed, tasks)


@dataclass
class Mark:
    """One recording of an event. `seconds` is when its stream reached it."""

    clock: Clock = field(default_factory=dict)
    reached: threading.Event = field(default_factory=threading.Event)
    seconds: float = 0.0


@dataclass(eq=False)
class Event(Resource):
    """A point in a stream that other streams and the program can wait for."""

    noun = "event"
    invalid = Status.RT_PARAM_INVALID
    context: Context
    mark: Mark | None = None
