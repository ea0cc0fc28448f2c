"""The harness's handle on a backend in a child process."""

import json
import os
import pickle
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from npubench.bench.workers.host import BUSY, Host
from npubench.bench.workers.launcher import import_path, launch
from npubench.errors import BackendError
from npubench.storage import check_temporary_room, writing_temporary_files

P = ParamSpec("P")
T = TypeVar("T")

_LOG_TAIL_BYTES = 4000


class WorkerTimeoutError(BackendError):
    """A call passed its time limit, and the worker was stopped."""


class Worker:
    """Starts at once and imports its backend in the background, so create several before calling any.

    with Worker("noe", timeout=300) as worker:
        worker.call(Host.probe, {}, threads=2)
        worker.call(Host.load, worker.call(Host.compile, model, calibration).artifact)
        outputs = worker.call(Host.run, feeds)
    """

    def __init__(self, backend: str, timeout: float) -> None:
        self.timeout = timeout
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the worker
        self._channel, their_channel = socket.socketpair()
        self._control, their_control = socket.socketpair()
        self._stream = self._channel.makefile("rwb")
        self._exit_code: bytes | None = None
        with their_channel, their_control:
            launch(their_control.fileno(), their_channel.fileno(), self._log.fileno())
        orders = {
            "backend": backend,
            "cwd": str(Path.cwd()),
            "path": import_path(),
            "environment": dict(os.environ),
            "tempdir": tempfile.gettempdir(),
            "cores": list(os.sched_getaffinity(0)) if sys.platform == "linux" else None,
        }
        self._control.sendall(json.dumps(orders).encode() + b"\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[Concatenate[Host, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `function(host, ...)` in the worker: a method of `Host`, or any module-level function."""
        self._channel.settimeout(self.timeout)
        try:
            pickle.dump((_in_worker, (function, *args), kwargs), self._stream, pickle.HIGHEST_PROTOCOL)
            self._stream.flush()
            kind = BUSY
            while kind == BUSY:
                kind, value = pickle.load(self._stream)
        except TimeoutError:
            self._stop()
            raise WorkerTimeoutError(
                f"No answer in {self.timeout:g} s during {function.__name__}, so the backend was stopped. "
                "If it is only slow, raise --timeout."
            ) from None
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            check_temporary_room()
            raise BackendError(self._crash_message(function.__name__)) from None
        if kind == "raised":
            raise value
        return cast(T, value)

    def log(self) -> str:
        """The end of what the worker has printed."""
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _LOG_TAIL_BYTES, max(0, size - _LOG_TAIL_BYTES))
        # The rest of a line that was cut might start in the middle of a path.
        whole_lines = tail.partition(b"\n")[2] if size > _LOG_TAIL_BYTES else tail
        return (whole_lines.strip() or tail).decode(errors="replace").strip()

    def close(self) -> None:
        """End the worker and every process that it started."""
        self._stop()
        with suppress(OSError):
            self._stream.close()
        self._channel.close()
        self._log.close()

    def _stop(self) -> None:
        if self._exit_code is None:
            self._exit_code = b""
            with self._control, suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)
                self._exit_code = self._control.recv(16)

    def _crash_message(self, step: str) -> str:
        if self._exit_code is None:
            # A worker that is exiting by itself gets the time to leave its own exit code.
            self._control.settimeout(2)
            with suppress(OSError):
                self._control.recv(1, socket.MSG_PEEK)
            self._control.settimeout(None)
        self._stop()
        code = int(self._exit_code or 1)
        if code == -signal.SIGKILL:
            cause = "was killed (SIGKILL), perhaps for lack of memory,"
        elif -code in list(signal.Signals):
            cause = f"crashed ({signal.Signals(-code).name})"
        else:
            cause = f"exited with code {code}"
        last_words = " ".join(line.strip()[:200] for line in self.log().splitlines()[-3:])
        return f"The backend {cause} during {step}." + (
            f" It last printed: {last_words}" if last_words else ""
        )


def _in_worker(host: Host, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """A full temporary folder is no fault of the backend's, however its libraries report it."""
    try:
        with writing_temporary_files():
            return function(host, *args, **kwargs)
    except Exception:
        check_temporary_room()
        raise
