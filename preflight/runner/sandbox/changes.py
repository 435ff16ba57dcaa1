"""What the script changed in scratch space, and the line that says so."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from preflight.records.units import plural, shortened, size_text
from preflight.runner.sandbox.areas import REST, SHM, Area, is_inside, is_placeholder

SHOWN_NAMES = 2
NAME_LENGTH = 40


class Change(NamedTuple):
    path: str
    size: int | None  # None if the file or folder was deleted or renamed


def mirror_of(path: str, areas: Sequence[Area]) -> str:
    """Return where changes to this path are kept."""
    root, mirror = next((area.root, area.mirror) for area in areas if area.mirror and is_inside(path, area.root))
    return os.path.normpath(os.path.join(mirror, os.path.relpath(path, root)))


def find(areas: Sequence[Area], scratch_root: str) -> list[Change]:
    """List the changes to files on disks, other than our own."""
    found: list[Change] = []
    for area in areas:
        if area.mirror and area.root != SHM:
            for folder, folders, names in os.walk(area.mirror):
                real = os.path.normpath(os.path.join(area.root, os.path.relpath(folder, area.mirror)))
                with suppress(OSError):
                    found += _changes_in(folder, real, {*folders, *names})
    return [change for change in found if not is_inside(change.path, scratch_root)]


def _changes_in(folder: str, real: str, names: set[str]) -> Iterator[Change]:
    for name in names:
        path = os.path.join(folder, name)
        status = os.lstat(path)
        if not stat.S_ISDIR(status.st_mode) and not is_placeholder(path):
            yield Change(os.path.join(real, name), status.st_size)
    if REST not in names and os.path.isdir(real):
        listed_at = os.stat(folder).st_ctime  # what another program has added since was not deleted
        for name in set(os.listdir(real)) - names:
            if os.lstat(os.path.join(real, name)).st_ctime <= listed_at:
                yield Change(os.path.join(real, name), None)


def summary(changes: Sequence[Change], kept_bytes: int) -> str | None:
    """Word the changes as one line, or return None if the script wrote nothing."""
    sizes = [change.size for change in changes if change.size is not None]
    discarded = []
    if sizes:
        discarded.append(f"writes to {plural(len(sizes), 'file')} ({size_text(sum(sizes))})")
    if len(sizes) < len(changes):
        discarded.append(plural(len(changes) - len(sizes), "deletion"))
    parts = []
    if discarded:
        parts.append(f"discarded the script's {' and '.join(discarded)}: {_examples(changes)}")
    if kept_bytes:
        parts.append(f"kept {size_text(kept_bytes)} of downloads")
    return "; ".join(parts) or None


def _examples(changes: Sequence[Change]) -> str:
    """Name first the files in the working directory, then those that would have been lost, then the largest."""
    here = os.getcwd()

    def interest(change: Change) -> tuple[bool, bool, int, str]:
        is_new = not os.path.lexists(change.path)
        return not is_inside(change.path, here), is_new, -(change.size or 0), change.path

    first = sorted(changes, key=interest)[:SHOWN_NAMES]
    names = [_short_path(change.path.removeprefix(os.path.join(here, ""))) for change in first]
    if len(changes) > SHOWN_NAMES:
        names.append("…")
    return ", ".join(names)


def _short_path(path: str) -> str:
    """Leave out the middle, which in a run's folder is only a date."""
    if len(path) <= NAME_LENGTH:
        return path
    first, _, rest = path[1:].partition(os.sep)
    if os.sep in rest:
        path = os.path.join(path[0] + first, "…", os.path.basename(path))
    return shortened(path, NAME_LENGTH)
