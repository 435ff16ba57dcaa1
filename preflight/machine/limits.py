"""The limits that the job inherits from this process."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace

from preflight.machine import cgroup
from preflight.machine.mounts import Mount
from preflight.machine.system_files import read, to_number
from preflight.machine.target import Target
from preflight.records.host import Limits
from preflight.records.units import UNLIMITED


def probe_limits(target: Target, mounts: Sequence[Mount]) -> Limits:
    """Read the limits on open files, locked memory and processes."""
    limits = _listed_in(target) if target.sysroot else _our_own()
    tasks = cgroup.task_room(cgroup.levels(target, mounts, "pids"))
    if tasks is None or (limits.processes is not None and limits.processes < tasks):
        return limits
    return replace(limits, processes=tasks)


def _our_own() -> Limits:
    if sys.platform == "win32":
        return Limits()
    import resource

    def limit(kind: int, hard: bool = False) -> int:
        value = resource.getrlimit(kind)[hard]
        return UNLIMITED if value == resource.RLIM_INFINITY or value < 0 else value

    return Limits(
        open_files=limit(resource.RLIMIT_NOFILE),
        open_files_hard=limit(resource.RLIMIT_NOFILE, hard=True),
        locked_memory=limit(resource.RLIMIT_MEMLOCK),
        processes=UNLIMITED if os.getuid() == 0 else limit(resource.RLIMIT_NPROC),  # the kernel exempts root
        address_space=limit(resource.RLIMIT_AS),
    )


def _listed_in(target: Target) -> Limits:
    table = read(target.path("/proc/self/limits"))

    def limit(name: str, hard: bool = False) -> int | None:
        row = re.search(rf"^Max {name} +(\S+) +(\S+)", table, re.MULTILINE)
        word = row[1 + hard] if row else ""
        return UNLIMITED if word == "unlimited" else to_number(word)

    return Limits(
        open_files=limit("open files"),
        open_files_hard=limit("open files", hard=True),
        locked_memory=limit("locked memory"),
        processes=limit("processes"),
        address_space=limit("address space"),
    )
