"""Locks on folders, which leave no file behind, work across users, and end with their process."""

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path


def lock_folder(folder: Path, held: ExitStack, wait: bool) -> bool:
    """Whether `held` now holds the lock."""
    descriptor = os.open(folder, os.O_RDONLY)
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True
