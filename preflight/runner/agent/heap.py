"""What this process has allocated and not freed. Unlike its resident pages, that shows a small leak."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
from typing import Iterator

SMALL_OBJECT_BYTES = 48  # Python's own allocator only counts its blocks
_MAPPED, _IN_USE = 4, 7  # `hblkhd` and `uordblks`

_libc = ctypes.CDLL(None)
_has_wide_fields = hasattr(_libc, "mallinfo2")  # since glibc 2.33


class _MallocInfo(ctypes.Structure):
    _fields_ = (("fields", (ctypes.c_size_t if _has_wide_fields else ctypes.c_uint) * 10),)


def heap_bytes() -> int:
    """Return the size of the heap. Before glibc 2.33 it wraps at 4 GiB, so only differences mean anything."""
    mallinfo = _libc.mallinfo2 if _has_wide_fields else _libc.mallinfo
    mallinfo.restype = _MallocInfo
    fields = mallinfo().fields
    return int(fields[_MAPPED] + fields[_IN_USE] + SMALL_OBJECT_BYTES * sys.getallocatedblocks())


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Keep our own many objects from starting the garbage collector, which the real job would not run here."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
