"""Writes down each collective that both watched ranks should enter, so that the supervisor can compare the two."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time
from typing import Any, Iterator

from ....records.observations import LongWait
from .. import barrier, frames
from ..channel import in_folder, send, slot

END, STOP = "end", "stop"  # the script has ended; or what follows cannot be compared
JOINED = "joined"  # nor can it after this, but the script has torch make up for ranks that differ
OWN_WORK_SECONDS = 20.0  # by which the rehearsal's own work, such as a scan, may hold a rank up

_count = _suspensions = 0
_forgiven_seconds = 0.0


def file_name(rank_slot: int) -> str:
    """Return the name of one rank's journal. Each line is a list: the kind, the group and the user's line."""
    return f"collectives-{rank_slot}"


def note(kind: str, group: str = "") -> None:
    """Write down that this rank enters a collective."""
    global _count
    _count += 1
    if barrier.has_given_up():  # it no longer hears the other's values, nor jumps with it
        kind = STOP
    os.write(_descriptor(slot()), f"{json.dumps([kind, group, frames.running_line()])}\n".encode())


@functools.lru_cache(maxsize=None)
def _descriptor(rank_slot: int) -> int:
    return os.open(in_folder(file_name(rank_slot)), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def count() -> int:
    """Return how many it has entered."""
    return _count


def is_suspended() -> bool:
    """Say whether the ranks may differ for now."""
    return _suspensions > 0


def suspend_inside(manager_class: Any) -> None:
    """Let the ranks differ inside each `with` block of this class."""

    def counting(method: Any, change: int) -> Any:
        @functools.wraps(method)
        def counted(*args: Any, **kwargs: Any) -> Any:
            global _suspensions
            try:
                return method(*args, **kwargs)
            finally:
                _suspensions += change

        return counted

    manager_class.__enter__ = counting(manager_class.__enter__, 1)
    manager_class.__exit__ = counting(manager_class.__exit__, -1)


def forgive_waits() -> None:
    """Allow for the rehearsal's own work in each wait from now on."""
    global _forgiven_seconds
    _forgiven_seconds = OWN_WORK_SECONDS


@contextlib.contextmanager
def timed(timeout: float) -> Iterator[None]:
    """Report a wait for the other rank that is longer than the group allows."""
    began = time.monotonic()
    yield
    if (seconds := time.monotonic() - began) > timeout + _forgiven_seconds:
        send(LongWait(seconds, timeout, frames.running_line()))
