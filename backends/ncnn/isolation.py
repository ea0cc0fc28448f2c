"""Trying an unproven model in a child process, which ncnn is free to crash."""

import ctypes
import faulthandler
import os
import pickle
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, TypeVar, cast

from npubench.errors import BackendError

T = TypeVar("T")

_M_PERTURB = -6
# glibc fills each new block with the low byte's complement, and four bytes of 0xFF are a NaN.
_FILL_WITH_NAN = 0x100


def isolated(work: Callable[[], T]) -> T:
    """What `work` gives or raises; a crash is a `BackendError`. Uninitialised memory reads as NaN."""
    # OpenMP's threads do not survive a fork, so the fork comes from a thread that has started none.
    with ThreadPoolExecutor(1) as fresh:
        answer, code = fresh.submit(_fork, work).result()
    if code < 0:
        raise BackendError(f"ncnn crashes ({signal.Signals(-code).name}).")
    if code:
        raise BackendError(f"ncnn exits with code {code}.")
    value = pickle.loads(answer)
    if isinstance(value, Exception):
        raise value
    return cast(T, value)


def _fork(work: Callable[[], object]) -> tuple[bytes, int]:
    source, sink = os.pipe()
    with os.fdopen(source, "rb") as reader:
        with os.fdopen(sink, "wb") as writer:
            if not (child := os.fork()):
                try:
                    _answer(work, writer)
                    os._exit(0)
                finally:
                    os._exit(1)
        answer = reader.read()
    return answer, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _answer(work: Callable[[], object], writer: BinaryIO) -> None:
    faulthandler.disable()
    # Other allocators have no such call.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_PERTURB, _FILL_WITH_NAN)
    try:
        value = work()
    except Exception as error:  # noqa: BLE001 - raised again in the parent
        value = error
    pickle.dump(value, writer)
    writer.flush()
