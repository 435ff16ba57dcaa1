"""The cache's files: one for each measurement, named after the working directory and the job."""

import os
import stat
import sys
import zlib
from contextlib import suppress

from preflight.inputs.files import open_regular
from preflight.records.units import MiB

MOST_FOR_A_DIRECTORY = 16  # so that a lookup stays quick
MOST_IN_ALL = 256
MOST_FILE_BYTES = MiB


def folder() -> str:
    """Return the folder that holds the measurements."""
    cache = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(cache):
        cache = os.path.expanduser("~/.cache")
    if not os.path.isabs(cache):
        raise OSError("this user has no home folder")
    return os.path.join(cache, "preflight", "measurements")


def load() -> list[str]:
    """Return the texts that were saved from this working directory, newest first, without any that is damaged."""
    texts = []
    for path in _newest_first(_prefix())[:MOST_FOR_A_DIRECTORY]:
        with suppress(OSError), open_regular(path) as file:
            checksum, _, content = file.read(MOST_FILE_BYTES).partition(b"\n")
            if _is_ours(os.fstat(file.fileno())) and checksum == _checksum(content).encode():
                texts.append(content.decode(errors="replace"))
    return texts


def save(name: str, text: str) -> None:
    """Write one text atomically, in place of any of that name, and drop the oldest where there are too many."""
    import tempfile

    os.makedirs(folder(), 0o700, exist_ok=True)
    content = text.encode()
    descriptor, draft = tempfile.mkstemp(dir=folder())
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(content).encode() + b"\n" + content)
        os.replace(draft, os.path.join(folder(), _prefix() + name))
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
    for prefix, most in ((_prefix(), MOST_FOR_A_DIRECTORY), ("", MOST_IN_ALL)):
        for path in _newest_first(prefix)[most:]:
            with suppress(OSError):
                os.unlink(path)


def _prefix() -> str:
    """A job's paths are relative to the working directory, so elsewhere the same words mean another job."""
    user = "" if sys.platform == "win32" else os.getuid()
    return _checksum(os.fsencode(f"{user}:{os.getcwd()}")) + "-"


def _checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def _newest_first(prefix: str) -> list[str]:
    times = {}
    with os.scandir(folder()) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.name.startswith(prefix) and _is_ours(status := entry.stat(follow_symlinks=False)):
                    times[entry.path] = status.st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def _is_ours(status: os.stat_result) -> bool:
    """In a cache that several users share, what another could have written must not decide on this user's job."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
