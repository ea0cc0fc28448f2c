"""Callbacks, and the threads that run them."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from npubench.backends.ascend.runtime.diagnostics import Call
from npubench.backends.ascend.runtime.status import AclError, Status
from npubench.backends.ascend.runtime.streams import AclStream, Clock, observe

_POLL_SECONDS = 0.05
_STOP_SECONDS = 5


@dataclass
class _Callback:
    function: Callable[[], object]
    stream: AclStream
    blocks: bool
    clock: Clock
    done: threading.Event = field(default_factory=threading.Event)


class _Running(threading.local):
    stream: AclStream | None = None
    told_to_stop = False


def _until_exit(function: Callable[[], object]) -> None:
    """`Callbacks.process` ends a thread with SystemExit."""
    with suppress(SystemExit):
        function()


class Callbacks:
    """The callbacks that streams have launched, and the threads that run them."""

    def __init__(self) -> None:
        self._ready: defaultdict[int, SimpleQueue[_Callback | None]] = defaultdict(SimpleQueue)
        self._threads: dict[int, threading.Thread] = {}
        self._running = _Running()
        self._lock = threading.RLock()

    @property
    def held_stream(self) -> AclStream | None:
        """The stream that waits for the callback which this thread is running."""
        return self._running.stream

    def launch(self, function: Callable[[], object], blocks: bool, stream: AclStream, call: Call) -> None:
        thread = stream.subscriber
        if thread is None:
            message = "no thread is subscribed to this stream. Call acl.rt.subscribe_report first."
            raise AclError(Status.RT_STREAM_SUBSCRIBE, "no-subscriber", message)
        callback = _Callback(function, stream, blocks, dict(stream.clock))

        def hand_over() -> None:
            self._queue(thread).put(callback)
            while blocks and not callback.done.wait(_POLL_SECONDS):
                if stream.subscriber != thread or thread not in sys._current_frames():
                    self._finish(callback)
                    raise AclError(Status.RT_THREAD_SUBSCRIBE, None, "its thread stopped first.")

        with self._lock:
            stream.blocking_callbacks += blocks
        stream.submit(hand_over, call)

    def process(self, timeout_ms: int, is_subscribed: Callable[[], bool]) -> None:
        """Run one callback. Programs start a thread before subscribing it, so neither failure is misuse."""
        if self._running.told_to_stop:
            raise SystemExit
        seconds = timeout_ms / 1000 if timeout_ms >= 0 else None
        if not is_subscribed():
            seconds = min(seconds or _POLL_SECONDS, _POLL_SECONDS)
        try:
            callback = self._queue(threading.get_ident()).get(timeout=seconds)
            self._running.told_to_stop = callback is None
        except Empty:
            callback = None
        if callback:
            self._run(callback)
        elif is_subscribed():
            raise AclError(Status.RT_REPORT_TIMEOUT, None, "no callback became ready.")
        else:
            raise AclError(Status.RT_THREAD_SUBSCRIBE, None, "this thread is subscribed to no stream.")

    def start_thread(self, function: Callable[[], object]) -> int:
        thread = threading.Thread(target=lambda: _until_exit(function), daemon=True)
        thread.start()
        assert thread.ident is not None
        self._threads[thread.ident] = thread
        return thread.ident

    def stop_thread(self, ident: int) -> bool:
        """Whether it ended. One that goes on calling `process_report` is ended there."""
        thread = self._threads.pop(ident, None)
        if thread is None:
            raise AclError(
                Status.INVALID_PARAM, "bad-handle", "acl.util.start_thread started no such thread."
            )
        if thread.is_alive():
            self._queue(ident).put(None)
            thread.join(_STOP_SECONDS)
            self._ready.pop(ident, None)
        return not thread.is_alive()

    def close(self) -> None:
        for ident, thread in list(self._threads.items()):
            self._queue(ident).put(None)
            thread.join(_POLL_SECONDS * 10)

    def _queue(self, thread: int) -> SimpleQueue[_Callback | None]:
        with self._lock:
            return self._ready[thread]

    def _run(self, callback: _Callback) -> None:
        if callback.done.is_set():
            return
        observe(callback.clock)
        self._running.stream = callback.stream if callback.blocks else None
        try:
            callback.function()
        finally:
            self._running.stream = None
            self._finish(callback)

    def _finish(self, callback: _Callback) -> None:
        with self._lock:
            if not callback.done.is_set():
                callback.stream.blocking_callbacks -= callback.blocks
                callback.done.set()
