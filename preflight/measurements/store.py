"""The cache's files: one for each measurement, named after the working directory and the job."""

import os
import sys
from contextlib import suppress

from preflight.inputs import user_cache

MOST_FOR_A_DIRECTORY = 16  # so that a lookup stays quick
MOST_IN_ALL = 256
KIND = "measurements"


def folder() -> str:
    """Return the folder that holds the measurements."""
    return user_cache.folder(KIND)


def load() -> list[str]:
    """Return the texts that were saved from this working directory, newest first, without any that is damaged."""
    texts = []
    for path in _newest_first(_prefix())[:MOST_FOR_A_DIRECTORY]:
        with suppress(OSError):
            texts.append(user_cache.read(KIND, os.path.basename(path)))
    return texts


def save(name: str, text: str) -> None:
    """Write one text atomically, in place of any of that name, and drop the oldest where there are too many."""
    user_cache.write(KIND, _prefix() + name, text)
    for prefix, most in ((_prefix(), MOST_FOR_A_DIRECTORY), ("", MOST_IN_ALL)):
        for path in _newest_first(prefix)[most:]:
            with suppress(OSError):
                os.unlink(path)


def _prefix() -> str:
    """A job's paths are relative to the working directory, so elsewhere the same words mean another job."""
    user = "" if sys.platform == "win32" else os.getuid()
    return user_cache.checksum(os.fsencode(f"{user}:{os.getcwd()}")) + "-"


def _newest_first(prefix: str) -> list[str]:
    times = {}
    with os.scandir(folder()) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.name.startswith(prefix) and user_cache.is_ours(status := entry.stat(follow_symlinks=False)):
                    times[entry.path] = status.st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)
