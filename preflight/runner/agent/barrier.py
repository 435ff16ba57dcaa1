"""Keeps the watched ranks in step: none leaves a collective before the others have reached as many.

Each rank has a slot in one small file, with its process id, its count of collectives and its global rank.
The rank with the lowest count never waits, so they cannot block each other.
"""

from __future__ import annotations

import os
import time
from functools import lru_cache
from typing import Callable

from .channel import in_folder, settings, slot

SLOT_NUMBERS = 3
GONE = 2**62  # as a count: this rank will not come again
LONGEST_NAP_SECONDS = 0.05
ARRIVAL_SECONDS = 3.0
IDLE_SECONDS = 30.0  # a rank that does nothing for so long is waiting for one that is not running

_has_given_up = _was_alone = False


@lru_cache(maxsize=None)
def _slots() -> tuple[memoryview, memoryview, memoryview]:
    """The process ids, the counts and the global ranks, by slot."""
    import mmap

    ranks = settings().watched_ranks
    size = ranks * SLOT_NUMBERS * 8
    with open(in_folder("barrier"), "ab+") as file:
        file.truncate(size)
        numbers = memoryview(mmap.mmap(file.fileno(), size)).cast("q")
    return numbers[:ranks], numbers[ranks : 2 * ranks], numbers[2 * ranks :]


def expect(ranks: int) -> None:
    """Have the ranks that are about to start waited for, for as long as this launcher lives."""
    expect_processes([os.getpid()] * ranks)
    for rank in range(ranks):
        _slots()[1][rank] = 0


def expect_processes(pids: list[int]) -> None:
    """Have each rank waited for, for as long as this process of its lives."""
    for rank, pid in enumerate(pids):
        _slots()[0][rank] = pid


def arrive() -> None:
    """Take this rank's slot."""
    pids, counts, _ = _slots()
    pids[slot()], counts[slot()] = os.getpid(), 0


def publish(global_rank: int) -> None:
    """Let the other rank know this one's number in the job."""
    _slots()[2][slot()] = global_rank


def global_ranks() -> list[int]:
    """Return the numbers that the ranks have published."""
    return list(_slots()[2])


def has_partner() -> bool:
    """Say whether the other rank is in the same job, and still running."""
    _, counts, ranks = _slots()
    return len(set(ranks)) == 2 and counts[1 - slot()] < GONE and _partners_ticks() is not None


def has_given_up() -> bool:
    """Say whether this rank has stopped waiting for the other, which was idle for too long."""
    return _has_given_up


def _partners_ticks() -> int | None:
    return None if _has_given_up else cpu_ticks(_slots()[0][1 - slot()])


def wait_for_arrivals() -> None:
    """Give a rank that the script has only just started the time to take its slot."""
    deadline = time.monotonic() + ARRIVAL_SECONDS
    while not all(_slots()[0]) and time.monotonic() < deadline:
        time.sleep(LONGEST_NAP_SECONDS)


def is_own_slot() -> bool:
    """Say whether this process is the rank itself, and not something that the rank started."""
    return bool(_slots()[0][slot()] == os.getpid())


def leave() -> None:
    """Let the others go on without this rank."""
    _slots()[1][slot()] = GONE


def has_left(rank: int) -> bool:
    """Say whether this rank is done."""
    return bool(_slots()[1][rank] >= GONE)


def next_number() -> int:
    """Return the number of this rank's next wait."""
    return int(_slots()[1][slot()]) + 1


def wait() -> None:
    """Wait until the other rank, if it is running, has come this far."""
    counts = _slots()[1]
    number = counts[slot()] = next_number()
    _wait_for(lambda: min(counts) >= number)


def wait_unless_awaited(is_done: Callable[[], bool]) -> None:
    """Wait for something of the other rank's, unless that one is waiting for this one in a collective."""
    counts = _slots()[1]
    _wait_for(lambda: is_done() or max(counts) > counts[slot()])


def _wait_for(is_done: Callable[[], bool]) -> None:
    global _has_given_up, _was_alone
    nap, busy_at = LONGEST_NAP_SECONDS / 500, time.monotonic()
    ticks: int | None = None
    while not is_done():
        if _was_alone or nap > LONGEST_NAP_SECONDS / 4:  # most waits are shorter than a look at the other is worth
            before, ticks = ticks, _partners_ticks()
            _was_alone = ticks is None
            if _was_alone:
                return
            if ticks != before:
                busy_at = time.monotonic()
        if time.monotonic() > busy_at + IDLE_SECONDS:
            _has_given_up = True
        time.sleep(nap)
        nap = min(2 * nap, LONGEST_NAP_SECONDS)


def cpu_ticks(pid: int) -> int | None:
    """Return the CPU time of a process and its children, or None once it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            state, *fields = stat.read().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    if state == b"Z":
        return None
    return sum(map(int, fields[10:14])) + sum(cpu_ticks(child) or 0 for child in _children(pid))


def _children(pid: int) -> list[int]:
    try:
        with open(f"/proc/{pid}/task/{pid}/children", "rb") as children:
            return [int(child) for child in children.read().split()]
    except OSError:  # not every kernel has the file
        return []
