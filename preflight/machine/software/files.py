"""Looking through an environment, where any file may be missing, unreadable or not what its name says."""

import os
from contextlib import suppress
from itertools import islice

from preflight.inputs.files import open_regular
from preflight.records.units import KiB

MAX_ENTRIES = 20_000  # of one folder
MAX_SMALL_FILE = 256 * KiB


def entries(folder: str, limit: int = MAX_ENTRIES) -> dict[str, bool]:
    """List the names in a folder, in order, with whether each is a folder itself."""
    with suppress(OSError, ValueError), os.scandir(folder) as listing:
        return dict(sorted([(entry.name, _is_folder(entry)) for entry in islice(listing, limit)]))
    return {}


def name_set(folder: str) -> set[str]:
    """Return only the names in a folder. `entries` also follows each link, of which libraries have many."""
    with suppress(OSError, ValueError), os.scandir(folder) as listing:
        return {entry.name for entry in islice(listing, MAX_ENTRIES)}
    return set()


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a symlink loop
        return False


def start_of(path: str, limit: int = MAX_SMALL_FILE) -> str:
    """Read the first bytes of a file as text. Empty when it cannot be read."""
    with suppress(OSError, ValueError), open_regular(path) as file:
        return file.read(limit).decode("utf-8", "surrogateescape").removeprefix("\ufeff")
    return ""
