"""What the preloaded library tells this process."""

from __future__ import annotations

import ctypes

MOST_CAPABILITIES = 32

_process = ctypes.CDLL(None)


def is_loaded() -> bool:
    """Whether the library was preloaded."""
    return hasattr(_process, "preflight_overflows")


def set_built_for(capabilities: list[int]) -> None:
    """Tell it which capabilities torch has code for, as 86 for 8.6."""
    slots = (ctypes.c_int * MOST_CAPABILITIES).in_dll(_process, "preflight_built_for")
    for at, capability in enumerate(sorted(set(capabilities))[-MOST_CAPABILITIES:]):
        slots[at] = capability


def overflows() -> ctypes.c_int:
    """Return the live count of requests that were granted although the card was full."""
    return ctypes.c_int.in_dll(_process, "preflight_overflows")


def launches() -> ctypes.c_uint:
    """Return the live count of the kernels that were launched."""
    return ctypes.c_uint.in_dll(_process, "preflight_launches")


def untouched_host_bytes() -> int:
    """Return the pinned and managed memory that a real run holds in RAM, and this one does not."""
    function = _process.preflight_untouched_host_bytes
    function.restype = ctypes.c_size_t
    return int(function())


def drop_pages(start: int, size: int, is_for_good: bool) -> None:
    """Give back the whole pages inside a block of RAM. Those that will never be written may exceed this machine's."""
    _process.preflight_drop_pages(ctypes.c_void_p(start), ctypes.c_size_t(size), is_for_good)


def take_pages(start: int, size: int) -> None:
    """Give each page of a block of RAM a place, without changing what it holds."""
    _process.preflight_take_pages(ctypes.c_void_p(start), ctypes.c_size_t(size))


def take_upload(target: int, source: int, size: int) -> bool:
    """Copy the last upload to the host address `target`, if it is the one that went to `source`."""
    return bool(_process.preflight_take_upload(ctypes.c_void_p(target), ctypes.c_void_p(source), ctypes.c_size_t(size)))
