"""Keeping one stage's freed memory from adding to the next one's peak."""

import ctypes


def return_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread alone. Other allocators have no such call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
