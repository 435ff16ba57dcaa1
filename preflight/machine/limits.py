"""The limits that the job inherits from this process."""

import os
import sys
from collections.abc import Sequence

from preflight.machine import cgroup
from preflight.machine.mounts import Mount
from preflight.machine.target import Target
from preflight.records.host import Limits
from preflight.records.units import UNLIMITED


def probe_limits(target: Target, mounts: Sequence[Mount]) -> Limits:
    if sys.platform == "win32":
        return Limits()
    import resource

    def limit(kind: int, hard: bool = False) -> int:
        value = resource.getrlimit(kind)[hard]
        return UNLIMITED if value == resource.RLIM_INFINITY or value < 0 else value

    processes = UNLIMITED if os.getuid() == 0 else limit(resource.RLIMIT_NPROC)  # the kernel exempts root
    tasks = cgroup.task_room(cgroup.levels(target, mounts, "pids"))
    return Limits(
        open_files=limit(resource.RLIMIT_NOFILE),
        open_files_hard=limit(resource.RLIMIT_NOFILE, hard=True),
        locked_memory=limit(resource.RLIMIT_MEMLOCK),
        processes=processes if tasks is None else min(processes, tasks),
        address_space=limit(resource.RLIMIT_AS),
    )
