"""Room on disks and in /dev/shm."""

import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from preflight.inputs.deadline import Stalled, Task
from preflight.inputs.hub_cache import cache_folders
from preflight.machine.mounts import Mount
from preflight.machine.target import Target
from preflight.needs import hub_ids
from preflight.records.host import Disk, Shm
from preflight.records.units import UNLIMITED, KiB

MAX_DISKS = 32
DISK_SECONDS = 3.0  # then a mount counts as stalled, and its room as unknown

_STORAGE = (
    *("btrfs", "exfat", "ext2", "ext3", "ext4", "f2fs", "fuseblk", "ntfs", "ntfs3", "overlay", "xfs", "zfs"),
    *("9p", "beegfs", "ceph", "cifs", "drvfs", "gpfs", "lustre", "nfs", "nfs4", "panfs", "smb3", "virtiofs", "wekafs"),
)
_SYSTEM_FOLDERS = ("/boot/", "/dev/", "/etc/", "/proc/", "/run/", "/snap/", "/sys/", "/usr/", "/var/lib/", "/mnt/wsl")


def probe_shm(target: Target, mounts: Sequence[Mount]) -> Shm:
    """Read the size of /dev/shm, and how much of it is free."""
    folder = target.path("/dev/shm")
    if target.sysroot and not os.path.ismount(folder):  # a copy of the folder is on our disk, and says nothing
        options = next((mount.options for mount in reversed(mounts) if mount.point == "/dev/shm"), "")
        size = re.search(r"\bsize=(\d{1,15})k\b", options)
        return Shm(int(size[1]) * KiB or UNLIMITED) if size else Shm()
    if not target.is_linux or not os.path.isdir(folder):
        return Shm()
    usage = shutil.disk_usage(folder)
    return Shm(usage.total, usage.free) if usage.total else Shm(UNLIMITED, UNLIMITED)  # mounted with size=0


def probe_disks(target: Target, mounts: Sequence[Mount]) -> tuple[Disk, ...]:
    """Read the disks of the job's folders. With no job, read them all, so that a snapshot can judge any job later."""
    output = target.spec.value("train.output_dir")
    folders = [output] if output and "://" not in output else []
    if not target.sysroot:
        folders.insert(0, ".")
        if hub_ids(target.spec.value):
            folders.append(cache_folders(target.job_environ)[0])
    tasks = [(Disk(folder=folder), Task(partial(_disk_of, folder))) for folder in dict.fromkeys(folders)]
    if not target.spec.sources and not target.sysroot:
        tasks += [(Disk(point), Task(partial(_disk_at, point))) for point in _storage_points(mounts)]
    disks: list[Disk] = []
    deadline = time.monotonic() + DISK_SECONDS
    for disk, task in tasks:
        with suppress(Stalled, OSError, ValueError):
            disk = task.result(max(deadline - time.monotonic(), 0))
        if disk.folder or all(disk.path != other.path for other in disks):
            disks.append(disk)
    return tuple(disks)


def _storage_points(mounts: Sequence[Mount]) -> list[str]:
    points = (mount.point for mount in mounts if mount.kind in _STORAGE or mount.kind.startswith("fuse."))
    return [point for point in dict.fromkeys(points) if not f"{point}/".startswith(_SYSTEM_FOLDERS)][:MAX_DISKS]


def _disk_of(folder: str) -> Disk:
    """A folder that does not exist yet will be made on the disk of its nearest ancestor."""
    existing = os.path.realpath(os.path.expanduser(folder))
    while not os.path.exists(existing) and os.path.dirname(existing) != existing:
        existing = os.path.dirname(existing)
    point = existing
    while not os.path.ismount(point) and os.path.dirname(point) != point:
        point = os.path.dirname(point)
    # Asked of the folder itself: a project quota shows there, and not at the mount point.
    return Disk(point, _free(existing), folder, os.path.isdir(existing) and os.access(existing, os.W_OK))


def _disk_at(point: str) -> Disk:
    return Disk(point, _free(point))


def _free(path: str) -> int | None:
    usage = shutil.disk_usage(path)
    return usage.free if usage.total else None  # object stores behind FUSE report no size at all
