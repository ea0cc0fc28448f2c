"""The harness's handle on a backend in a child process."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar, cast

from npubench.bench.workers.host import BUSY, Host
from npubench.bench.workers.supervisor import SIGNALLED
from npubench.errors import BackendError

P = ParamSpec("P")
T = TypeVar("T")

# A new interpreter, unlike multiprocessing's, does not run the user's script again.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from npubench.bench.workers.supervisor import main; main(int(sys.argv[2]), sys.argv[3])"
)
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
        # The user's own modules stay importable, but cannot stand in for a library.
        path = sorted(map(str, sys.path), key=lambda entry: Path(entry).resolve() == Path.cwd())
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOT, json.dumps(path), str(theirs.fileno()), backend],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._stream = self._channel.makefile("rwb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[Concatenate[Host, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `function(host, ...)` in the worker: a method of `Host`, or any module-level function."""
        self._channel.settimeout(self.timeout)
        try:
            pickle.dump((function, args, kwargs), self._stream, pickle.HIGHEST_PROTOCOL)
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
            raise BackendError(self._obituary(function.__name__)) from None
        if kind == "raised":
            raise value
        return cast(T, value)

    def log(self) -> str:
        """The end of what the worker has printed."""
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _LOG_TAIL_BYTES, max(0, size - _LOG_TAIL_BYTES))
        return tail.decode(errors="replace").strip()

    def close(self) -> None:
        """End the worker and every process that it started."""
        self._stop()
        with suppress(OSError):
            self._stream.close()
        self._channel.close()
        self._log.close()

    def _stop(self) -> None:
        if self._process.returncode is None:
            self._process.communicate(b"\n")

    def _obituary(self, step: str) -> str:
        # A worker that is exiting by itself gets the time to leave its own exit code.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._stop()
        code = self._process.returncode
        if code == SIGNALLED + signal.SIGKILL:
            cause = "was killed (SIGKILL), perhaps for lack of memory,"
        elif code - SIGNALLED in list(signal.Signals):
            cause = f"crashed ({signal.Signals(code - SIGNALLED).name})"
        else:
            cause = f"exited with code {code}"
        last_words = " ".join(self.log().splitlines()[-3:])[-400:]
        return f"The backend {cause} during {step}." + (
            f" It last printed: {last_words}" if last_words else ""
        )
