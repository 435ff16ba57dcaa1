"""Counting a dataset's files by suffix and drawing a random sample of them, in memory that does not grow with it."""

import math
import os
import random
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from fnmatch import translate
from itertools import islice
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from preflight.sizing.dataset.formats import FORMATS
from preflight.sizing.dataset.pattern import Pattern
from preflight.sizing.dataset.spread import sampling_error

SAMPLED_FILES = 400  # of each suffix
SAMPLED_FOLDERS = 2048  # at each depth
MAX_DEPTH = 32
MAX_SUFFIXES = 32  # unknown ones beyond these, as in `shard.0001`, count as having none
# At each depth, folders are listed in random order until both are reached. The others are taken to be alike.
ENOUGH_ENTRIES = 100_000
ENOUGH_FOLDERS = 64
ENTRIES_BETWEEN_CLOCKS = 1024

T = TypeVar("T")
Entries = list[os.DirEntry[str]]
Filter = Callable[[str], object] | None  # of file names


class FileGroup(NamedTuple):
    """The files with one suffix."""

    files: float
    error: float  # of the count, as a share of it
    paths: list[str]  # a random sample, or all of them


class Listing(NamedTuple):
    """A dataset's files, by suffix."""

    kinds: dict[str, FileGroup]
    is_complete: bool  # false when time ran out inside a folder, so that the counts are lower bounds


class _Reservoir(Generic[T]):
    """A uniform sample of a stream. It jumps to the next item to keep (Li's algorithm L), so most cost nothing."""

    def __init__(self, size: int, chance: random.Random) -> None:
        self.size, self.chance, self.seen = size, chance, 0
        self.items: list[T] = []
        self._next, self._odds = size - 1, 1.0
        self._jump()

    def _jump(self) -> None:
        self._odds *= (1 - self.chance.random()) ** (1 / self.size)
        self._next += 1 + int(math.log(1 - self.chance.random()) / math.log1p(-self._odds))

    def extend(self, items: list[T]) -> None:
        self.items += items[: self.size - len(self.items)]
        while self._next < self.seen + len(items):
            self.items[self.chance.randrange(self.size)] = items[self._next - self.seen]
            self._jump()
        self.seen += len(items)


class _Level:
    """What the folders at one depth hold."""

    def __init__(self, chance: random.Random, is_late: Callable[[], bool]) -> None:
        self.files: dict[str, _Reservoir[os.DirEntry[str]]] = defaultdict(lambda: _Reservoir(SAMPLED_FILES, chance))
        self.folders: _Reservoir[tuple[str, Pattern]] = _Reservoir(SAMPLED_FOLDERS, chance)
        self.entries: list[int] = []  # of each folder that was listed
        self.is_late, self.is_complete = is_late, True

    def scan(self, folder: str, pattern: Pattern) -> None:
        endings = "|".join(map(translate, pattern.endings())) or "(?!)"
        is_wanted = None if pattern.is_matched else re.compile(endings).match
        self.entries.append(0)
        with os.scandir(folder) as entries:
            while batch := list(islice(entries, ENTRIES_BETWEEN_CLOCKS)):
                self.entries[-1] += len(batch)
                self._sort(self._take_alike(batch, is_wanted), pattern, is_wanted)
                if len(batch) == ENTRIES_BETWEEN_CLOCKS and self.is_late():
                    self.is_complete = False
                    return

    def _take_alike(self, batch: Entries, is_wanted: Filter) -> Entries:
        """Takes the files of the leading suffixes in bulk, which is several times faster, and returns the rest."""
        while batch and (suffix := suffix_of(batch[0].name)) in FORMATS:
            ending = batch[0].name[-len(suffix) - 1 :]
            alike = [entry for entry in batch if entry.name.endswith(ending) and entry.name[0] != "."]
            if not alike or any(entry.is_dir(follow_symlinks=False) for entry in alike):
                break
            batch = [entry for entry in batch if not entry.name.endswith(ending)] if len(alike) < len(batch) else []
            if wanted := [entry for entry in alike if is_wanted(entry.name)] if is_wanted else alike:
                self.files[suffix].extend(wanted)
        return batch

    def _sort(self, batch: Entries, pattern: Pattern, is_wanted: Filter) -> None:
        for entry in batch:
            name = entry.name
            if name[0] == "." or name == "__MACOSX":
                continue
            suffix = suffix_of(name)
            is_known = suffix in FORMATS
            try:  # following a link costs a system call, and some datasets are nothing but links to files
                is_folder = entry.is_dir(follow_symlinks=not is_known)
            except OSError:
                continue
            if is_folder:
                if (rest := pattern.after(name)).positions:
                    self.folders.extend([(entry.path, rest)])
            elif is_wanted is None or is_wanted(name):
                has_room = is_known or suffix in self.files or len(self.files) < MAX_SUFFIXES
                self.files[suffix if has_room else ""].extend([entry])

    def has_enough(self) -> bool:
        return len(self.entries) >= ENOUGH_FOLDERS and (sum(self.entries) >= ENOUGH_ENTRIES or self.is_late())


def suffix_of(name: str) -> str:
    """Give a name's suffix in lower case, without its dot."""
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot else ""


def list_files(root: str, pattern: Pattern, is_late: Callable[[], bool]) -> Listing:
    """Count and sample the files that match, one depth of folders at a time."""
    if not os.path.isdir(root):
        return Listing({suffix_of(os.path.basename(root)): FileGroup(1, 0, [root])}, True)
    os.scandir(root).close()  # an unreadable root is an error; an unreadable folder in it is passed over
    chance = random.Random(0)
    strata: dict[str, list[FileGroup]] = defaultdict(list)
    visited = {_identity(str(parent)) for parent in Path(root).resolve().parents}
    folders, total, weight, error, is_complete = [(root, pattern)], 1, 1.0, 0.0, True
    for _ in range(MAX_DEPTH):
        level, tried = _Level(chance, is_late), 0
        for folder, rest in folders:
            tried += 1
            with suppress(OSError):
                if (identity := _identity(folder)) not in visited:
                    visited.add(identity)
                    level.scan(folder, rest)
            if level.has_enough():
                break
        weight *= total / tried
        error = math.hypot(error, sampling_error(level.entries, tried / total))
        is_complete &= level.is_complete
        for suffix, files in level.files.items():
            strata[suffix].append(FileGroup(files.seen * weight, error, sorted(entry.path for entry in files.items)))
        folders, total = sorted(level.folders.items), level.folders.seen
        chance.shuffle(folders)
        if not folders:
            break
    return Listing({suffix: merged(kinds) for suffix, kinds in strata.items()}, is_complete)


def _identity(folder: str) -> tuple[int, int] | str:
    """Tells a folder that a link leads back to. Some network file systems have no inode numbers."""
    status = os.stat(folder)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(folder)


def merged(kinds: list[FileGroup]) -> FileGroup:
    """Join groups into one sample, to which each gives its share."""
    count, chance = sum(kind.files for kind in kinds), random.Random(0)
    paths = []
    for kind in kinds:
        share = round(kind.files * min(1, SAMPLED_FILES / count))
        paths += chance.sample(kind.paths, min(share, len(kind.paths)))
    return FileGroup(count, sum(kind.files * kind.error for kind in kinds) / count, paths)
