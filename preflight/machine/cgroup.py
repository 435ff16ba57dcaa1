"""The control groups that we run in, v1, v2 or a mix of both, and the limits that they and their ancestors set."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from preflight.machine.mounts import Mount
from preflight.machine.system_files import read, read_number, read_table, to_number
from preflight.machine.target import Target

V1_UNLIMITED = 2**62  # v1 has no word for it: it gives the largest multiple of the page size
MAX_DEPTH = 64
USUAL_MOUNT = "/sys/fs/cgroup"
WSL_OWN_GROUP = "wsl-user"  # WSL keeps 32 MiB of the VM for itself with it; no user set that limit


class Level(NamedTuple):
    """Our cgroup, or one of its ancestors."""

    name: str  # as /proc/PID/cgroup spells it
    folder: str
    version: int

    def number(self, file: str) -> int | None:
        number = read_number(f"{self.folder}/{file}")
        return None if number is None or number >= V1_UNLIMITED else number

    def table(self, file: str) -> dict[str, int]:
        return read_table(f"{self.folder}/{file}")


class MemoryCap(NamedTuple):
    """A memory limit, and the cgroup that sets it."""

    level: Level
    limit: int
    headroom: int  # with page cache counted as free
    source: str


def group_of(membership: str, controller: str) -> tuple[str, int] | None:
    """The group and version that govern a controller, from /proc/PID/cgroup. On a hybrid host v1 wins."""
    unified = None
    for line in membership.splitlines():
        fields = line.split(":", 2)
        if len(fields) == 3 and controller in fields[1].split(","):
            return fields[2], 1
        if len(fields) == 3 and fields[:2] == ["0", ""]:
            unified = fields[2], 2
    return unified


def levels(target: Target, mounts: Sequence[Mount], controller: str) -> list[Level]:
    """From our own group up to the highest one that can be seen."""
    membership = read(target.path("/proc/self/cgroup"))
    guess = "/", 1 if not membership and os.path.isdir(target.path(f"{USUAL_MOUNT}/{controller}")) else 2
    group, version = group_of(membership, controller) or guess
    if ".." in group.split("/"):  # outside our namespace: the files that we can see are another group's
        return []
    candidates = [mount for mount in reversed(mounts) if _carries(mount, controller, version)]
    if not any(mount.kind.startswith("cgroup") for mount in mounts):
        candidates = [Mount("/", USUAL_MOUNT if version == 2 else f"{USUAL_MOUNT}/{controller}", "", "")]
    mount = min((one for one in candidates if is_within(group, one.root)), key=lambda one: len(one.root), default=None)
    if mount is None:
        return []
    root, top = mount.root.rstrip("/"), target.path(mount.point)
    steps = [step for step in group[len(root) :].split("/") if step][:MAX_DEPTH]
    return [
        Level("/".join([root, *steps[:depth]]) or "/", os.path.join(top, *steps[:depth]), version)
        for depth in range(len(steps), -1, -1)
        if steps[:depth] != [WSL_OWN_GROUP]
    ]


def is_within(group: str, ancestor: str) -> bool:
    """Say whether a cgroup is this ancestor, or lies below it."""
    return f"{group}/".startswith(ancestor.rstrip("/") + "/")


def _carries(mount: Mount, controller: str, version: int) -> bool:
    if version == 2:
        return mount.kind == "cgroup2"
    return mount.kind == "cgroup" and controller in mount.options.split(",")


def memory_caps(chain: Sequence[Level], own: int) -> list[MemoryCap]:
    """Every hard limit over us. `own` is this process's memory, which the job will not have to share with."""
    caps = []
    for level in chain:
        file = "memory.max" if level.version == 2 else "memory.limit_in_bytes"
        if (limit := _limit(level, chain, file, "hierarchical_memory_limit")) is not None:
            held = max(_unreclaimable(level) - own, 0)
            caps.append(MemoryCap(level, limit, max(limit - held, 0), f"cgroup {file}"))
    return caps


def _limit(level: Level, chain: Sequence[Level], file: str, inherited: str) -> int | None:
    limit = level.number(file)
    if level.version == 2:
        return limit
    if level is not chain[0] and limit is not None and level.number("memory.use_hierarchy") == 0:
        return None
    if level is chain[-1] or (level is chain[0] and not os.path.exists(f"{chain[-1].folder}/{file}")):
        above = level.table("memory.stat").get(inherited, V1_UNLIMITED)  # v1 tells of ancestors that we cannot see
        return above if above < (V1_UNLIMITED if limit is None else limit) else limit
    return limit


def _unreclaimable(level: Level) -> int:
    """0 where cache cannot be told from the rest: usage alone climbs to the limit in any group that reads files."""
    stat = level.table("memory.stat")
    if not stat:
        return 0
    if level.version == 2:
        usage, kernel_caches = level.number("memory.current"), stat.get("slab_reclaimable")
    else:
        usage, kernel_caches = level.number("memory.usage_in_bytes"), level.number("memory.kmem.usage_in_bytes")
        stat |= {name.removeprefix("total_"): size for name, size in stat.items() if name.startswith("total_")}
    if "inactive_file" in stat or "active_file" in stat:
        cache = stat.get("inactive_file", 0) + stat.get("active_file", 0)
    else:
        cache = max(stat.get("file", stat.get("cache", 0)) - stat.get("shmem", 0), 0)
    return (usage or 0) - cache - (kernel_caches or 0)


def swap_room(chain: Sequence[Level], caps: Sequence[MemoryCap], own: int) -> int | None:
    """How much more we may swap out. v2 caps swap alone, and v1 caps RAM and swap together."""
    rooms = []
    for level in chain:
        if level.version == 2:
            if (limit := level.number("memory.swap.max")) is not None:
                rooms.append(limit - (level.number("memory.swap.current") or 0))
        elif caps and (limit := _limit(level, chain, "memory.memsw.limit_in_bytes", "hierarchical_memsw_limit")):
            swapped = (level.number("memory.memsw.usage_in_bytes") or 0) - (level.number("memory.usage_in_bytes") or 0)
            headroom = limit - max(_unreclaimable(level) - own, 0) - max(swapped, 0)
            rooms.append(headroom - min(cap.headroom for cap in caps))
    return max(min(rooms), 0) if rooms else None


def throttle(chain: Sequence[Level]) -> int | None:
    """Return the lowest `memory.high`, above which the kernel slows a job down."""
    highs = (level.number("memory.high") for level in chain if level.version == 2)
    return min((high for high in highs if high is not None), default=None)


def oom_kills(level: Level) -> int | None:
    """Count the processes that were killed in this cgroup for lack of memory."""
    return level.table("memory.events" if level.version == 2 else "memory.oom_control").get("oom_kill")


def cpu_quota(chain: Sequence[Level]) -> float | None:
    """Return the tightest quota, in CPUs."""
    quotas = []
    for level in chain:
        if level.version == 2:
            first, _, second = read(f"{level.folder}/cpu.max").partition(" ")
            quota, period = to_number(first), to_number(second)
        else:
            quota = level.number("cpu.cfs_quota_us")
            period = quota and level.number("cpu.cfs_period_us")
        if quota and period:
            quotas.append(quota / period)
    return min(quotas, default=None)


def task_room(chain: Sequence[Level]) -> int | None:
    """How many more processes and threads may start."""
    limits = ((level, level.number("pids.max")) for level in chain)
    rooms = (max(limit - (level.number("pids.current") or 0), 0) for level, limit in limits if limit is not None)
    return min(rooms, default=None)
