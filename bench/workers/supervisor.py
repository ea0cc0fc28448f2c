"""The small process between the harness and a local worker, which sees that nothing outlives the harness.

A worker stuck in native code cannot notice that the harness was killed, so another process must.
"""

import json
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from typing import Any

from npubench.backends.registry import backend_type
from npubench.bench.workers.host import Host
from npubench.errors import NpubenchError

#: The kinds of reply. `BUSY` only says that the call is making progress, which restarts its time limit.
BUSY, RAISED, RETURNED = "busy", "raised", "returned"


def supervise(control_fd: int, channel_fd: int, log_fd: int) -> None:
    """Read a worker's orders from `control_fd`, and write its exit code back. Returns only in the worker."""
    control, channel = socket.socket(fileno=control_fd), socket.socket(fileno=channel_fd)
    channel.set_inheritable(False)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log_fd, stream.fileno())
    os.close(log_fd)
    with control.makefile("rb") as lines:
        orders = json.loads(lines.readline())
    _adopt(orders)
    scratch = tempfile.mkdtemp(prefix="npubench-", dir=orders["tempdir"])
    worker = os.fork()
    if worker == 0:
        control.close()
        os.setpgid(0, 0)
        os.environ["TMPDIR"] = tempfile.tempdir = scratch
        _serve(channel, orders["backend"])
        return

    channel.close()
    with suppress(OSError):
        # Both sides do this, since either may run first.
        os.setpgid(worker, worker)
    signal.signal(signal.SIGTERM, lambda *_: _kill_group(worker))
    threading.Thread(target=_kill_when_dismissed, args=(control, worker), daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    _kill_group(worker)
    shutil.rmtree(scratch, ignore_errors=True)
    with suppress(OSError):
        control.sendall(b"%d" % code)
    os._exit(0)


def _serve(channel: socket.socket, backend: str) -> None:
    """Answer the harness's calls until it hangs up."""
    stream, sending = channel.makefile("rwb"), threading.Lock()

    def reply(kind: str, value: object = None) -> None:
        with sending:
            pickle.dump((kind, value), stream, pickle.HIGHEST_PROTOCOL)
            stream.flush()

    host = Host(backend, lambda: reply(BUSY))
    # Importing now overlaps with the harness reading the model. `probe` reports a failure.
    with suppress(Exception):
        backend_type(backend)
    while stream.peek(1):
        try:
            reply(RETURNED, host.answer(*pickle.load(stream)))
        except NpubenchError as error:
            reply(RAISED, error)


def _adopt(orders: dict[str, Any]) -> None:
    """Take on the harness's surroundings, which may have changed since the launcher started."""
    os.chdir(orders["cwd"])
    sys.path[:] = orders["path"]
    os.environ.clear()
    os.environ.update(orders["environment"])
    if sys.platform == "linux":
        os.sched_setaffinity(0, orders["cores"])


def _kill_when_dismissed(control: socket.socket, worker: int) -> None:
    # Returns when the harness hangs up, or dies.
    with suppress(OSError):
        control.recv(1)
    _kill_group(worker)


def _kill_group(worker: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)
