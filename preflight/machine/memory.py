"""RAM and swap, as far as the job may use them."""

import sys
from collections.abc import Sequence
from contextlib import suppress

from preflight.machine import cgroup
from preflight.machine.mounts import Mount
from preflight.machine.processes import largest_processes
from preflight.machine.system_files import read_table
from preflight.machine.target import Target
from preflight.records.host import Memory

BUSY_SHARE = 0.05  # with less than this in use, no other process is worth the time that it takes to find it


def probe_memory(target: Target, mounts: Sequence[Mount]) -> Memory:
    """Read the RAM, the swap and the tightest limit on them."""
    if not target.is_linux:
        return _without_proc()
    info = read_table(target.path("/proc/meminfo"))
    own = read_table(target.path("/proc/self/status")).get("RssAnon", 0)
    total, available = info.get("MemTotal"), _available(info)
    if available is not None:
        available += own + _spare_zfs_arc(target)
        available = min(available, total or available)

    chain = cgroup.levels(target, mounts, "memory")
    caps = cgroup.memory_caps(chain, own)
    lowest = min(caps, key=lambda cap: cap.limit, default=None)
    fullest = min(caps, key=lambda cap: cap.headroom, default=None)
    swap, swap_room = info.get("SwapFree", info.get("SwapTotal")), cgroup.swap_room(chain, caps, own)

    if fullest and (available is None or fullest.headroom < available):
        group, is_busy = fullest.level.name, fullest.limit - fullest.headroom > BUSY_SHARE * fullest.limit
    else:
        group, is_busy = None, bool(total and available is not None and total - available > BUSY_SHARE * total)
    return Memory(
        total=total,
        available=available,
        swap=swap if swap is None or swap_room is None else min(swap, swap_room),
        limit=lowest.limit if lowest else None,
        limit_available=fullest.headroom if fullest else None,
        limit_source=lowest.source if lowest else None,
        throttle=cgroup.throttle(chain),
        oom_kills=_oom_kills(target, chain, lowest),
        processes=largest_processes(target, group) if is_busy else None,
    )


def _available(info: dict[str, int]) -> int | None:
    if "MemAvailable" in info or "MemFree" not in info:
        return info.get("MemAvailable")
    caches = sum(info.get(name, 0) for name in ("Buffers", "Cached", "SReclaimable"))  # WSL 1 and old kernels
    return info["MemFree"] + max(caches - info.get("Shmem", 0), 0)


def _spare_zfs_arc(target: Target) -> int:
    """ZFS gives its cache back under pressure, but the kernel reports it as used."""
    arc = read_table(target.path("/proc/spl/kstat/zfs/arcstats"))
    return max(arc.get("size", 0) - arc.get("c_min", 0), 0)


def _oom_kills(target: Target, chain: Sequence[cgroup.Level], cap: cgroup.MemoryCap | None) -> int | None:
    """Under our limit if there is one, and otherwise on the whole machine."""
    counts = [cgroup.oom_kills(level) for level in (*chain[:1], *([cap.level] if cap else []))]
    if not cap or counts == [None, None]:
        counts.append(read_table(target.path("/proc/vmstat")).get("oom_kill"))
    return max((count for count in counts if count is not None), default=None)


def _without_proc() -> Memory:
    import psutil

    ram = psutil.virtual_memory()
    # macOS and Windows grow their swap files on demand, so what is free there now says too little.
    swap = ram.total
    with suppress(OSError, RuntimeError):  # Windows, with its performance counters off
        page_file = psutil.swap_memory()
        is_off = sys.platform == "win32" and page_file.total == 0
        swap = 0 if is_off else max(page_file.free, swap)
    return Memory(total=ram.total, available=ram.available, swap=swap)
