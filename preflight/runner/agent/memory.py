"""What this process holds."""

from __future__ import annotations

import contextlib
import mmap
import os
import random
import sys
from collections import deque
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, Callable

SAMPLED_ITEMS = 64  # of each long container
MOST_VISITS = 200_000
MOST_DEPTH = 12
PAGE_BYTES = 4096
ALIGNMENT_BYTES = 16  # of CPython's allocator
PAGES_AT_ONCE = 2**20

counted_bytes: Callable[[], int] = int  # the RAM that a real run would hold, and this one only counts


def anonymous_bytes() -> int:
    """Return the RAM that no file backs, whether it is held or counted."""
    with open("/proc/self/status", "rb") as status:
        return counted_bytes() + sum(int(line.split()[1]) * 1024 for line in status if line.startswith(b"RssAnon:"))


def trimmed_bytes() -> int:
    """Return the same after glibc has handed back what freed tensors left behind."""
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)
    return anonymous_bytes()


def machine_bytes() -> int:
    """Return all of this machine's RAM."""
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def absent_bytes(start: int, size: int) -> int:
    """Return the size of the whole pages in this range that have never been read or written."""
    import ctypes

    first, end = -(-start // mmap.PAGESIZE), (start + size) // mmap.PAGESIZE
    absent = 0
    for page in range(first, end, PAGES_AT_ONCE):
        states = ctypes.create_string_buffer(min(end - page, PAGES_AT_ONCE))
        address, length = ctypes.c_void_p(page * mmap.PAGESIZE), ctypes.c_size_t(len(states) * mmap.PAGESIZE)
        if not ctypes.CDLL(None).mincore(address, length, states):
            absent += states.raw.count(0)
    return absent * mmap.PAGESIZE


def file_mappings() -> list[range]:
    """Return the addresses at which files are mapped."""
    with open("/proc/self/maps", "rb") as maps:
        spans = [line.split()[0].split(b"-") for line in maps if b" /" in line]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def object_bytes(root: object) -> int:
    """Size the Python objects under `root` by sampling: the pages that a forked worker copies when it reads them all.

    Reading an object writes its reference count. That dirties its first page, and never an array's data.
    """
    sampler = random.Random(0)
    reached: dict[int, tuple[object, int, float]] = {}  # each object, its holder's id, and how many it stands for there
    queue = deque([(root, 0, 1.0, 0)])
    while queue and len(reached) < MOST_VISITS:
        item, holder, weight, depth = queue.pop()
        if id(item) in reached:  # a shared key or label stands for no others
            reached[id(item)] = (item, 0, 1.0)
        elif not isinstance(item, (type, ModuleType, FunctionType)):
            reached[id(item)] = (item, holder, weight)
            count, parts = _parts(item, sampler) if depth < MOST_DEPTH else (0, [])
            queue.extend((part, id(item), count / len(parts), depth + 1) for part in parts)
    weights = {0: 1.0}
    for address, (_, holder, weight) in reached.items():  # a holder comes before what it holds
        weights[address] = weights[holder] * weight
    return round(sum(_touched_bytes(item) * weights[address] for address, (item, _, _) in reached.items()))


def _touched_bytes(item: object) -> int:
    size = sys.getsizeof(item) if type(item).__module__ == "builtins" else type(item).__basicsize__
    return min(-(-size // ALIGNMENT_BYTES) * ALIGNMENT_BYTES, PAGE_BYTES)


def _parts(item: Any, sampler: random.Random) -> tuple[int, list[object]]:
    """How many objects it refers to, and a sample of them."""
    if isinstance(item, (list, tuple)):
        return len(item), list(item) if len(item) <= SAMPLED_ITEMS else sampler.sample(item, SAMPLED_ITEMS)
    if isinstance(item, dict):
        pairs = islice(dict.items(item), 0, None, len(item) // SAMPLED_ITEMS + 1)
        return 2 * len(item), [part for pair in pairs for part in pair]
    try:
        return 1, [object.__getattribute__(item, "__dict__")]  # `getattr` could run the user's code
    except AttributeError:
        return 0, []
