"""A full disk, for this process or a worker."""

import errno
import os


def no_room(*_):
    """As a failed write does, this names no file."""
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
