"""What a process tree keeps in shared memory. Other programs use /dev/shm too, so its total says nothing."""

import os
import re
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from preflight.runner.tree import read_proc

SHM = "/dev/shm"
BLOCK_BYTES = 512

_MAPPING = re.compile(rb"^(\w+)-(\w+) .w.s (\w+) \S+ (\d+) +(/dev/shm/|/dev/zero|/memfd:|/SYSV)", re.MULTILINE)
_MADE_UP_NAMES = ("torch_", "psm_", "sem.", "pym-", "nccl-", "cuda.shm.", "__KMP_")  # each rank would make its own


class Shared(NamedTuple):
    segments: int = 0  # in /dev/shm, without a name that another rank could know
    files: int = 0  # in /dev/shm, by a name that the script chose
    mapped: int = 0  # the length of shared mappings outside /dev/shm, such as pinned memory


class Segments:
    """Looks at a tree's shared memory again and again.

    `folder` takes the tree's new files: /dev/shm, or the folder there that stands in for it. `on_found` is told each
    of them once, so that it can be removed. A script that is killed cannot do that itself.
    """

    def __init__(self, folder: str = SHM, on_found: Callable[[str], None] = lambda path: None) -> None:
        self._folder = folder
        self._on_found = on_found
        self._before = {entry.name for entry in (*_entries(SHM), *_entries(folder))}
        self._old_inodes = {entry.inode() for entry in _entries(SHM)}
        self._pids: set[int] = set()
        self._inodes: set[int] = set()  # of all that the tree has had open for writing
        self._created: set[str] = set()

    def note_created(self, path: str) -> None:
        """Take this path in /dev/shm for the tree's, though it may never be seen open."""
        self._claim(os.path.relpath(path, SHM).partition("/")[0])

    def _claim(self, name: str) -> None:
        if name not in self._before and name not in self._created and name not in (os.curdir, os.pardir):
            self._created.add(name)
            self._on_found(os.path.join(self._folder, name))

    def look(self, pids: Sequence[int]) -> Shared:
        """Measure these processes. torch unlinks a segment at once, so it shows only among mappings and descriptors."""
        self._pids.update(pids)
        held: dict[int, int] = {}
        elsewhere: dict[int, int] = {}
        for pid in pids:
            for start, end, offset, inode, place in _MAPPING.findall(read_proc(pid, "maps")):
                sizes = held if place == b"/dev/shm/" else elsewhere
                sizes[int(inode)] = max(sizes.get(int(inode), 0), int(end, 16) - int(start, 16) + int(offset, 16))
        for pid in pids:
            held |= _open_for_writing(pid)
        self._inodes.update(held)
        files = 0
        by_pid = tuple(f"torch_{pid}_" for pid in pids)
        for entry in self._ours():
            self._claim(entry.name)
            if not entry.name.startswith(_MADE_UP_NAMES):
                files += _size(entry.path)
                held.pop(entry.inode(), None)
            elif entry.inode() in held or entry.name.startswith(by_pid):  # the others are another rank's
                held[entry.inode()] = _size(entry.path)
        segments = sum(size for inode, size in held.items() if inode not in self._old_inodes)
        return Shared(segments, files, sum(elsewhere.values()))

    def _ours(self) -> list[os.DirEntry[str]]:
        new = [entry for entry in _entries(self._folder) if entry.name not in self._before]
        if self._folder != SHM:
            return new
        by_pid = tuple(f"torch_{pid}_" for pid in self._pids)
        return [
            entry
            for entry in new
            if entry.name in self._created or entry.inode() in self._inodes or entry.name.startswith(by_pid)
        ]


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def _open_for_writing(pid: int) -> dict[int, int]:
    sizes = {}
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for one in descriptors:
            with suppress(OSError):  # it was closed meanwhile
                if os.readlink(one.path).startswith(f"{SHM}/") and os.lstat(one.path).st_mode & stat.S_IWUSR:
                    found = os.stat(one.path)
                    sizes[found.st_ino] = found.st_blocks * BLOCK_BYTES
    return sizes


def _size(path: str) -> int:
    inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    blocks = 0
    for file in (path, *inside):
        with suppress(OSError):
            blocks += os.lstat(file).st_blocks
    return blocks * BLOCK_BYTES
