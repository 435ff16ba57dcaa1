"""How many CPUs the job may keep busy."""

import os
import re
from collections.abc import Sequence

from preflight.machine import cgroup
from preflight.machine.mounts import Mount
from preflight.machine.system_files import read
from preflight.machine.target import Target


def probe_cpus(target: Target, mounts: Sequence[Mount]) -> float | None:
    """The least of the affinity mask and the cgroup's quota, which the mask does not reflect."""
    if not target.is_linux:
        return os.cpu_count()
    allowed = _listed_in(target) if target.sysroot else len(os.sched_getaffinity(0))
    quota = cgroup.cpu_quota(cgroup.levels(target, mounts, "cpu"))
    return min(filter(None, (allowed, quota)), default=None)


def _listed_in(target: Target) -> int:
    mask = re.search(r"^Cpus_allowed_list:(.*)", read(target.path("/proc/self/status")), re.MULTILINE)
    listed = mask[1] if mask else read(target.path("/sys/devices/system/cpu/online"))
    ranges = re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", listed)
    count = sum(max(int(last or first) - int(first) + 1, 0) for first, last in ranges)
    return count or len(re.findall(r"^processor\b", read(target.path("/proc/cpuinfo")), re.MULTILINE))
