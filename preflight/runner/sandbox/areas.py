"""Which folder takes the writes to each part of the file system."""

import os
from collections.abc import Iterable
from typing import NamedTuple

SHM = "/dev/shm"

# The format that native/scratch.h describes.
PLACEHOLDER = "preflight:"
REST = ".preflight-rest"

_KERNEL_TREES = ("/dev", "/proc", "/sys")


class Area(NamedTuple):
    root: str
    folder: str | None  # ours, and removed afterwards; None where writes are real

    @property
    def mirror(self) -> str | None:
        """What stands for the root inside the folder."""
        # The number keeps the mirrors of nested roots apart.
        return self.folder and os.path.normpath(f"{self.folder}/{len(self.root)}{self.root}")


def real_areas(own_folder: str) -> list[Area]:
    """Divide the file system for a run whose writes are all real. Only what lies in the last area is the user's."""
    return [Area(root, None) for root in (own_folder, *_KERNEL_TREES, "/")]


def plan_areas(scratch_root: str, own_folder: str, caches: Iterable[str]) -> list[Area]:
    """Divide the file system, deepest root first.

    Shared memory stays in /dev/shm, where it is measured. A download stays on its cache's disk, which has room for it
    and where keeping it takes only a rename.
    """
    name = f".{os.path.basename(scratch_root)}"
    areas = [Area("/", scratch_root), *(Area(root, None) for root in (*_KERNEL_TREES, own_folder))]
    if os.access(SHM, os.W_OK):
        areas += [Area(SHM, os.path.join(SHM, name)), Area(os.path.join(SHM, name, "own"), None)]
    folder_on_disk = {os.stat(scratch_root).st_dev: scratch_root}
    for cache in caches:
        existing = _nearest_existing(cache)
        if os.access(existing, os.W_OK):
            folder = folder_on_disk.setdefault(os.stat(existing).st_dev, os.path.join(existing, name))
            if folder != scratch_root:
                areas.append(Area(cache, folder))
    return sorted(areas, key=lambda area: len(area.root), reverse=True)


def make_mirror(root: str, mirror: str) -> None:
    """Create a mirror in which nothing has changed yet."""
    os.makedirs(mirror)
    os.symlink(PLACEHOLDER + os.path.join(root, ""), os.path.join(mirror, REST))


def is_inside(path: str, folder: str) -> bool:
    """Say whether the path is the folder or lies below it."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def is_placeholder(path: str) -> bool:
    """Say whether this entry of a mirror only stands for a real one."""
    return os.path.islink(path) and os.readlink(path).startswith(PLACEHOLDER)


def _nearest_existing(path: str) -> str:
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path
