"""Managing the memory of npubench's own processes."""

import atexit
import ctypes
import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def collect_less_often() -> None:
    """Modules and graphs are many objects with few cycles, which Python would search again and again."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def return_freed_memory() -> None:
    """Keeps one stage's freed memory from adding to the next one's peak.

    glibc keeps what a thread has freed for that thread alone. Other allocators have no such call.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
