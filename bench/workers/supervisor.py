"""The small process between the harness and a worker, which sees that nothing outlives the harness.

A worker stuck in native code cannot notice that the harness was killed, so another process must.
"""

import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress

#: The supervisor exits with this plus the number of the signal that ended the worker, as a shell does.
SIGNALLED = 128


def main(channel_fd: int, backend: str) -> None:
    channel = socket.socket(fileno=channel_fd)
    channel.set_inheritable(False)
    scratch = tempfile.mkdtemp(prefix="npubench-")
    worker = os.fork()
    if worker == 0:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        os.environ["TMPDIR"] = tempfile.tempdir = scratch
        from npubench.bench.workers.host import serve

        serve(channel, backend)
        return

    channel.close()
    with suppress(OSError):
        # Both sides do this, since either may run first.
        os.setpgid(worker, worker)
    signal.signal(signal.SIGTERM, lambda *_: _kill_group(worker))
    threading.Thread(target=_kill_when_dismissed, args=(worker,), daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    _kill_group(worker)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(code if code >= 0 else SIGNALLED - code)


def _kill_when_dismissed(worker: int) -> None:
    # Returns when the harness writes a byte, or dies.
    os.read(sys.stdin.fileno(), 1)
    _kill_group(worker)


def _kill_group(worker: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)
