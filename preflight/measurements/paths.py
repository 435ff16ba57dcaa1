"""Choosing which of the paths that a run touched are its inputs, and are therefore compared later."""

import os
import re
import stat
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from math import ceil

from preflight.job.commands.kinds import SHELL_SUFFIXES

MOST_PATHS = 200  # of data files, and of folders, so that comparing them stays instant however large the dataset
MOST_LISTED_NAMES = 10_000
SOURCE_SUFFIXES = (".py", ".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini", ".json", *SHELL_SUFFIXES)

_PREFLIGHT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "")
_OF_THE_SYSTEM = r"^/(usr(?!/src)|lib\w*|s?bin|etc|proc|sys|dev(?!/shm)|run(?!/media)|var/(cache|db|lib/sss|log|run))/"
_OF_LIBRARIES = r"/\.[^/]+/|/lib/python3|-packages/|/torchinductor_|\.(pyc|so[.\d]*|lock)$|/lock\.mdb$"


def relative(path: str) -> str:
    """Shorten a path under the working directory, so that it still holds when the project moves."""
    shortened = os.path.relpath(path)
    if shortened.split(os.sep)[0] == os.pardir:
        return os.path.abspath(path)
    return shortened


def users_paths(paths: Iterable[str]) -> set[str]:
    """Leave out what belongs to the system, to Python, to a hidden cache or to preflight."""
    not_the_users = re.compile(f"{_OF_THE_SYSTEM}|{_OF_LIBRARIES}")
    own = {relative(path) for path in paths if not path.startswith(_PREFLIGHT)}
    return {path for path in own if not not_the_users.search(os.path.join(os.curdir, path))}


def paths_to_watch(modules: set[str], files: set[str], folders: set[str], written: set[str]) -> list[str]:
    """Return the modules, a sample of the files, and a sample of patterns for the folders' names.

    A few steps read few of a dataset's files, so the files beside them fill the sample up.
    """
    data = set()
    for path in files - modules:
        is_output = path in written and not path.endswith(SOURCE_SUFFIXES)  # such as a checkpoint that was resumed
        if not is_output and os.path.isfile(path):
            data.add(path)
    patterns = _sample(_patterns(folders, modules, data, written), MOST_PATHS)
    read = _sample(data, MOST_PATHS)
    unread: set[str] = set()
    for pattern in patterns:
        unread.update(matching_paths(pattern) or ())
    unread = users_paths(unread) - data - modules - written
    beside = filter(os.path.isfile, _sample(unread, MOST_PATHS - len(read)))
    return [*sorted(modules), *read, *beside, *patterns]


def is_pattern(path: str) -> bool:
    """Say whether this stands for the names in a folder, as `images/*` and `./*.bin` do."""
    return os.path.basename(path).startswith("*")


def matching_paths(pattern: str) -> list[str] | None:
    """List what a pattern matches. None if its folder cannot be read, or is too large to list quickly."""
    folder, name = os.path.split(pattern)
    with suppress(OSError), os.scandir(folder) as entries:
        paths = [entry.path for entry in islice(entries, MOST_LISTED_NAMES + 1)]
        if len(paths) <= MOST_LISTED_NAMES:
            return sorted(path for path in paths if path.endswith(name[1:]))
    return None


def _patterns(folders: set[str], modules: set[str], data: set[str], written: set[str]) -> set[str]:
    """Beside code and outputs, and in a folder that all share, files come and go: only names like those read count."""
    mixed = {os.curdir}
    for path in written:
        while path not in mixed:
            mixed.add(path)
            path = os.path.dirname(path)
    mixed.update(map(os.path.dirname, modules), filter(_is_shared, folders))
    patterns = {os.path.join(folder, "*") for folder in folders - mixed}
    like_the_data = {_pattern_of(path) for path in data if not path.endswith(SOURCE_SUFFIXES)}
    for pattern in like_the_data - set(map(_pattern_of, written)):
        if os.path.dirname(pattern) in folders and os.path.dirname(pattern) in mixed:
            patterns.add(pattern)
    return patterns


def _is_shared(folder: str) -> bool:
    """Say whether any program may keep its files here, as in /tmp and /dev/shm."""
    with suppress(OSError):
        return bool(os.stat(folder).st_mode & stat.S_ISVTX)
    return False


def _pattern_of(path: str) -> str:
    return os.path.join(os.path.dirname(path) or os.curdir, "*" + os.path.splitext(path)[1])


def _sample(paths: Collection[str], most: int) -> Sequence[str]:
    """Take the shallowest paths, which are configs, indexes and a dataset's top, and others evenly from the rest."""
    by_depth = sorted(paths, key=lambda path: (not path.endswith(SOURCE_SUFFIXES), path.count(os.sep), path))
    if len(by_depth) <= most or not most:
        return by_depth[:most]
    half = most // 2
    return by_depth[:half] + by_depth[half :: ceil((len(by_depth) - half) / (most - half))]
