"""Telling a condition on random values, such as a crop's size, from one that moves with the run. Pure."""

from __future__ import annotations

from collections import defaultdict

from .conditions import Mark

LEAST_CHANGES = 4  # of different sizes and in both directions, with none that came twice


class Noise:
    """Pools the changes of each condition over all calls of its function."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # of the marks that follow nothing
        self._names: dict[object, set[str]] = defaultdict(set)
        self._changes: dict[object, set[float]] = defaultdict(set)
        self._steady: set[object] = set()
        self._noisy: set[object] = set()

    def observe(self, name: str, mark: Mark, change: float) -> None:
        """Take in how far a mark has moved in one round."""
        condition = (name.partition(":")[0], mark.line, name.rpartition(" ")[2])
        if not change or condition in self._steady:
            return
        changes = self._changes[condition]
        if change in changes and condition not in self._noisy:
            self._steady.add(condition)
            return
        changes.add(change)
        self._names[condition].add(name)
        if len(changes) >= LEAST_CHANGES and min(changes) < 0 < max(changes):
            self._noisy.add(condition)
            self.names |= self._names[condition]
