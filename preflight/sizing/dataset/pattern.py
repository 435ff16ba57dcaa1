"""Matching a glob one folder at a time. The `glob` module holds whole folders in memory, and follows link loops."""

import os
import re
from fnmatch import fnmatchcase
from typing import NamedTuple


class Pattern(NamedTuple):
    """What is left of a glob inside some folder. Once it is used up, everything below matches."""

    parts: tuple[str, ...] = ()
    positions: frozenset[int] = frozenset({0})  # `**` lets a path be at several parts at once

    @property
    def is_matched(self) -> bool:
        """Whether the glob is used up."""
        return len(self.parts) in self.positions

    def after(self, name: str) -> "Pattern":
        """Step into `name`. If no position is left, nothing at or below it matches."""
        if self.is_matched:
            return self
        reached = {at + (self.parts[at] != "**") for at in self.positions if fnmatchcase(name, self.parts[at])}
        return _pattern(self.parts, reached)

    def endings(self) -> list[str]:
        """List the globs that a file's name may match in this folder."""
        return [self.parts[at] for at in self.positions if at == len(self.parts) - 1]

    def starts_in(self, folder: str) -> bool:
        """Tell whether anything in a folder matches the start of the glob."""
        try:
            with os.scandir(folder) as entries:
                return any(self.after(entry.name).positions for entry in entries)
        except OSError:
            return False


def _pattern(parts: tuple[str, ...], positions: set[int]) -> Pattern:
    for at, part in enumerate(parts):
        if part == "**" and at in positions:  # it may stand for no folder at all
            positions.add(at + 1)
    return Pattern(parts, frozenset(positions))


def split_pattern(path: str) -> tuple[str, Pattern]:
    """Split a path into the folder before its first wildcard, and the rest."""
    parts = path.replace(os.sep, "/").split("/")
    first = next((at for at, part in enumerate(parts) if re.search(r"[*?[]", part)), len(parts))
    root = "/".join(parts[:first]) or ("/" if first else ".")
    return root, _pattern(tuple(part for part in parts[first:] if part not in ("", ".")), {0})
