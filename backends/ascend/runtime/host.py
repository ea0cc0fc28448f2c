"""Host memory that the program got from Python and not from pyACL."""

import ctypes
import mmap
import os
import threading
from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from npubench.backends.ascend.runtime.hazards import Uses
from npubench.models.graph import Array

_MOST_OBJECTS = 32
_MOST_BYTES = 32 << 20
# However large they are: a call can take several pointers that were made just before it.
_FEWEST_OBJECTS = 4
_PAGES_PER_PROBE = 512
_ADDRESS_LIMIT = 1 << 63


@dataclass
class HostObject:
    """A Python object whose address the program has taken.

    `data` is the bytes of a Python object, and keeps it alive.
    """

    address: int
    data: Array
    uses: Uses = field(default_factory=Uses)


class HostObjects:
    """The latest objects whose address was taken. acllite uses such addresses after dropping the objects."""

    def __init__(self) -> None:
        self._recent: OrderedDict[int, HostObject] = OrderedDict()
        self._bytes = 0
        self._lock = threading.RLock()

    def add(self, data: Array) -> int:
        address: int = data.__array_interface__["data"][0]
        with self._lock:
            entry = self._recent.pop(address, None) or HostObject(address, data[:0])
            if len(data) > len(entry.data):
                self._bytes += len(data) - len(entry.data)
                entry.data = data
            self._recent[address] = entry
            while len(self._recent) > (_FEWEST_OBJECTS if self._bytes > _MOST_BYTES else _MOST_OBJECTS):
                self._bytes -= len(self._recent.popitem(last=False)[1].data)
        return address

    def find(self, address: int) -> HostObject | None:
        with self._lock:
            inside = (x for x in list(self._recent.values()) if 0 <= address - x.address < len(x.data))
            return self._recent.get(address) or next(inside, None)


class _Span:
    """Lends numpy some memory as writable bytes, and keeps its owner alive."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


def view(address: int, size: int, owner: object = None) -> Array:
    """An array of the bytes at an address, which keeps `owner` alive."""
    return np.asarray(_Span(address, size, owner))


def is_mapped(address: int, size: int, writable: bool) -> bool:
    """Whether this process can read, or write, a range of addresses.

    Pass a byte of each page through a pipe: the kernel refuses an address that would crash Python.
    """
    if not 0 < address <= _ADDRESS_LIMIT - size:
        return False
    pages = range(address - address % mmap.PAGESIZE, address + size, mmap.PAGESIZE)
    reader, writer = os.pipe()
    try:
        for first in range(0, len(pages), _PAGES_PER_PROBE):
            chunk = pages[first : first + _PAGES_PER_PROBE]
            probes = [(ctypes.c_char * 1).from_address(max(page, address)) for page in chunk]
            if os.writev(writer, probes) < len(probes):
                return False
            if os.readv(reader, probes if writable else [bytearray(len(probes))]) < len(probes):
                return False
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
    return True
