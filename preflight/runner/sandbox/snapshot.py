"""Keeping scratch space as it is at one moment, so that a command can be started again from there."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from preflight.runner.sandbox.areas import is_inside

MOST_BYTES = 8 * 2**30
BLOCK_BYTES = 512


def take(mirror: str, downloads: Sequence[str]) -> bool:
    """Copy a mirror, and say whether there was room. The folders in `downloads` only grow, so they are linked."""
    room = min(shutil.disk_usage(mirror).free // 2, MOST_BYTES)

    def copy(source: str, target: str) -> None:
        nonlocal room
        if any(is_inside(source, folder) for folder in downloads):
            os.link(source, target)
        elif os.path.isfile(source):
            room -= os.stat(source).st_blocks * BLOCK_BYTES
            if room >= 0:
                _copy_sparse(source, target)

    with suppress(shutil.Error):  # a file that went meanwhile
        shutil.copytree(mirror, _copy_of(mirror), symlinks=True, copy_function=copy)
    return room >= 0


@contextmanager
def restored(mirror: str) -> Iterator[None]:
    """Put the copy in the mirror's place for as long as the block lasts."""
    _swap(mirror)
    try:
        yield
    finally:
        _swap(mirror)


def _copy_of(mirror: str) -> str:
    return f"{mirror}-snapshot"


def _swap(mirror: str) -> None:
    os.rename(mirror, f"{mirror}-aside")
    os.rename(_copy_of(mirror), mirror)
    os.rename(f"{mirror}-aside", _copy_of(mirror))


def _copy_sparse(source: str, target: str) -> None:
    with open(source, "rb", buffering=0) as old, open(target, "wb", buffering=0) as new:
        end = 0
        with suppress(OSError):  # there is no more data
            while True:
                start = old.seek(end, os.SEEK_DATA)
                end = old.seek(start, os.SEEK_HOLE)
                new.seek(start)
                while start < end and (sent := os.sendfile(new.fileno(), old.fileno(), start, end - start)):
                    start += sent
        new.truncate(os.path.getsize(source))
    shutil.copystat(source, target)
