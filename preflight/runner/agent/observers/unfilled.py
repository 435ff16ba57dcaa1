"""Finds large buffers that are allocated and not yet written, such as a replay buffer. They take RAM as they fill."""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Iterator
from typing import Any, Callable

import torch

from ...events import BufferSearchBegan, BufferSearchEnded
from ..channel import send
from ..memory import absent_bytes, machine_bytes
from ..tensors import is_plain

LARGE_BYTES = 64 * 2**20
HOLDERS_AT_ONCE = 1000

counted_elsewhere: list[Callable[[Any], object]] = []  # tests for a tensor whose RAM is counted, written or not


def report_unfilled() -> None:
    """Send the bytes of large arrays and tensors that have no page behind them yet.

    The search reads every object, which copies the pages that forked workers share. That RAM is not the job's.
    """
    holes = _mappings_with_holes()
    if not holes:
        return
    send(BufferSearchBegan())
    shared = _shared_bytes()
    buffers = dict(_large_buffers())
    inside = {start: size for start, size in buffers.items() if any(start + size // 2 in hole for hole in holes)}
    unfilled = sum(absent_bytes(start, size) for start, size in inside.items())
    send(BufferSearchEnded(unfilled, max(shared - _shared_bytes(), 0)))


def _shared_bytes() -> int:
    with open("/proc/self/smaps", "rb") as smaps:
        return sum(int(line.split()[1]) * 1024 for line in smaps if line.startswith(b"Shared_Dirty:"))


def _mappings_with_holes() -> list[range]:
    """Return the private anonymous mappings that malloc could have made, and that are far from resident."""
    found, span = [], range(0)
    with open("/proc/self/smaps", "rb") as smaps:
        for line in smaps:
            first, *rest = line.split()
            if not first.endswith(b":"):
                start, end = (int(address, 16) for address in first.split(b"-"))
                is_anonymous = rest[0] == b"rw-p" and rest[4:] in ([], [b"[heap]"])
                span = range(start, end) if is_anonymous else range(0)
            elif first == b"Rss:" and len(span) - int(rest[0]) * 1024 < LARGE_BYTES:
                span = range(0)
            elif first == b"VmFlags:" and span and (b"nr" not in rest or len(span) > machine_bytes()):
                found.append(span)  # `nr` is only address space, unless Linux would have refused it otherwise
    return found


def _large_buffers() -> Iterator[tuple[int, int]]:
    """Yield the address and size of each. The collector tracks neither arrays nor containers that hold only arrays."""
    array_class = getattr(sys.modules.get("numpy"), "ndarray", None)
    holders: list[Any] = [_frame_values(), *gc.get_objects()]
    for tensor in [holder for holder in holders if type(holder) in (torch.Tensor, torch.nn.Parameter)]:
        if is_plain(tensor) and tensor.untyped_storage().nbytes() >= LARGE_BYTES and not _is_counted(tensor):
            yield tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
    while holders:
        parts = gc.get_referents(*holders[-HOLDERS_AT_ONCE:])
        del holders[-HOLDERS_AT_ONCE:]
        for part in itertools.filterfalse(gc.is_tracked, parts):
            kind = type(part)
            if kind is dict or kind is tuple:
                holders.append(part)
            elif kind is array_class:
                owner = part.base if type(part.base) is array_class else part
                if owner.nbytes >= LARGE_BYTES and not (is_plain(owner.base) and _is_counted(owner.base)):
                    yield owner.ctypes.data, owner.nbytes


def _is_counted(tensor: Any) -> bool:
    return any(test(tensor) for test in counted_elsewhere)


def _frame_values() -> list[Any]:
    values: list[Any] = []
    frame: Any = sys._getframe(2)
    while frame:
        values += frame.f_locals.values()
        frame = frame.f_back
    return values
