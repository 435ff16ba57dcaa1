"""Files in the user's cache folder: written in one step, and read only if they are whole and the user's own."""

import os
import stat
import sys
import zlib
from contextlib import suppress

from preflight.inputs.files import open_regular
from preflight.records.units import MiB

MOST_FILE_BYTES = MiB


def folder(kind: str) -> str:
    """Return the folder for one kind of file. Raises OSError."""
    cache = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(cache):
        cache = os.path.expanduser("~/.cache")
    if not os.path.isabs(cache):
        raise OSError("this user has no home folder")
    return os.path.join(cache, "preflight", kind)


def read(kind: str, name: str) -> str:
    """Return a file's text. Raises OSError, also if it is damaged or another user could have written it."""
    with open_regular(os.path.join(folder(kind), name)) as file:
        first_line, _, content = file.read(MOST_FILE_BYTES).partition(b"\n")
        if not is_ours(os.fstat(file.fileno())) or first_line != checksum(content).encode():
            raise OSError(f"{name} cannot be trusted")
    return content.decode(errors="replace")


def write(kind: str, name: str, text: str) -> None:
    """Write a file in place of any of that name. Raises OSError."""
    import tempfile

    os.makedirs(folder(kind), 0o700, exist_ok=True)
    content = text.encode()
    descriptor, draft = tempfile.mkstemp(dir=folder(kind))
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(checksum(content).encode() + b"\n" + content)
        os.replace(draft, os.path.join(folder(kind), name))
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def checksum(content: bytes) -> str:
    """Return eight hexadecimal digits."""
    return f"{zlib.crc32(content):08x}"


def is_ours(status: os.stat_result) -> bool:
    """In a cache that several users share, what another could have written must not decide on this user's job."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
