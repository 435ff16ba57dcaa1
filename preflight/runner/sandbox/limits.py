"""Ending the script before it exhausts the machine."""

import shutil
import threading
from collections.abc import Callable, Iterable
from typing import Literal

from preflight.machine import cgroup
from preflight.machine.mounts import read_mounts
from preflight.machine.system_files import read_table
from preflight.machine.target import Target
from preflight.records.spec import JobSpec
from preflight.records.units import GiB, MiB

SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.01, 0.1
FASTEST_GROWTH = 100 * GiB  # a second: far beyond what many threads can fill
RESERVE_SHARE = 0.1  # of the RAM or the disk that is free at the start
LEAST_RESERVE_BYTES, MOST_RESERVE_BYTES = 64 * MiB, 4 * GiB
LEAST_DISK_RESERVE_BYTES = 256 * MiB
POLLS_AHEAD = 3  # we may be late by this many, and the script goes on at its present rate


def free_ram_reader() -> Callable[[], int]:
    """Return a reader of what is free on this very machine, under its tightest cgroup and without swap."""
    here = Target(JobSpec(), {})
    chain = cgroup.levels(here, read_mounts(here), "memory")

    def free_ram() -> int:
        info = read_table("/proc/meminfo")
        return min(
            [info.get("MemAvailable", info.get("MemFree", 0)), *(cap.headroom for cap in cgroup.memory_caps(chain, 0))]
        )

    return free_ram


class Guard:
    """Halts the script in time, from a thread of its own: one look at a large tree can outlast the rest of the RAM."""

    def __init__(self, free_ram: Callable[[], int], is_disk_full: Callable[[], bool], halt: Callable[[], None]) -> None:
        self._free_ram, self._is_disk_full, self._halt = free_ram, is_disk_full, halt
        self._free = free_ram()
        self._reserve = min(max(self._free * RESERVE_SHARE, LEAST_RESERVE_BYTES), MOST_RESERVE_BYTES)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.lacking: Literal["memory", "disk"] | None = None  # set once it has halted the script

    def __enter__(self) -> "Guard":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._done.wait(self._seconds_to_spare()):
            before, self._free = self._free, self._free_ram()
            if self._free - min(POLLS_AHEAD * max(before - self._free, 0), self._reserve) < self._reserve:
                self._trip("memory")
            elif self._is_disk_full():
                self._trip("disk")

    def _seconds_to_spare(self) -> float:
        seconds = (self._free - self._reserve) / FASTEST_GROWTH
        return min(max(seconds, SHORTEST_POLL_SECONDS), LONGEST_POLL_SECONDS)

    def _trip(self, lacking: Literal["memory", "disk"]) -> None:
        self._halt()
        self.lacking = lacking
        self._done.set()


class SpaceGuard:
    """Watches the free space on the disks of these folders."""

    def __init__(self, folders: Iterable[str]) -> None:
        self._reserves = {folder: _reserve(shutil.disk_usage(folder).free) for folder in folders}

    def is_nearly_full(self) -> bool:
        """Say whether any of the disks is down to its reserve."""
        return any(shutil.disk_usage(folder).free < reserve for folder, reserve in self._reserves.items())


def _reserve(free: int) -> float:
    usual = min(max(free * RESERVE_SHARE, LEAST_DISK_RESERVE_BYTES), MOST_RESERVE_BYTES)
    return min(usual, free / 2)
