"""The other processes that hold the most memory."""

import mmap
import os

from preflight.machine import cgroup
from preflight.machine.system_files import names_in, read, read_table, to_number
from preflight.machine.target import Target
from preflight.records.host import Process
from preflight.records.units import MiB

MAX_SCANNED = 20_000
MAX_NAMED = 5
SMALLEST_NAMED = 64 * MiB


def largest_processes(target: Target, group: str | None) -> tuple[Process, ...]:
    """Only those in `group`, when it is a cgroup's limit that leaves the least room."""
    proc = target.path("/proc")
    skipped = {*_kernel_threads(proc), *([] if target.sysroot else [str(os.getpid())])}
    pids = [pid for name in names_in(proc) or () if name not in skipped and (pid := to_number(name))]
    found: list[Process] = []
    for size, pid in sorted(((_private_bytes(f"{proc}/{pid}"), pid) for pid in pids[:MAX_SCANNED]), reverse=True):
        if size < SMALLEST_NAMED or len(found) == MAX_NAMED:
            break
        membership = cgroup.group_of(read(f"{proc}/{pid}/cgroup"), "memory") if group else None
        if not (group and membership) or cgroup.is_within(membership[0], group):
            found.append(Process(pid, read(f"{proc}/{pid}/comm").strip() or None, size))
    return tuple(found)


def _kernel_threads(proc: str) -> list[str]:
    """They hold no memory of their own, and a large machine has thousands."""
    return read(f"{proc}/2/task/2/children").split() if read(f"{proc}/2/comm").strip() == "kthreadd" else []


def _private_bytes(folder: str) -> int:
    """Resident memory that no file backs. `statm` is the cheapest file that tells it."""
    pages = [to_number(word) or 0 for word in read(f"{folder}/statm").split()[1:3]]
    if len(pages) < 2:
        return read_table(f"{folder}/status").get("RssAnon", 0)
    return (pages[0] - pages[1]) * mmap.PAGESIZE
