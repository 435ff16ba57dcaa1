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
        return len(self.parts) in self.positions

    def after(self, name: str) -> "Pattern":
        """Without positions, nothing at or below `name` matches."""
        if self.is_matched:
            return self
        reached = {at + (self.parts[at] != "**") for at in self.positions if fnmatchcase(name, self.parts[at])}
        return _pattern(self.parts, reached)

    def endings(self) -> list[str]:
        """The globs that a file's name may match in this folder."""
        return [self.parts[at] for at in self.positions if at == len(self.parts) - 1]

    def starts_in(self, folder: str) -> bool:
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
    """The folder before the first wildcard, and the rest."""
    parts = path.replace(os.sep, "/").split("/")
    first = next((at for at, part in enumerate(parts) if re.search(r"[*?[]", part)), len(parts))
    root = "/".join(parts[:first]) or ("/" if first else ".")
    return root, _pattern(tuple(part for part in parts[first:] if part not in ("", ".")), {0})
