"""Working out how often something happens, such as a save, from the steps that really ran. Pure."""

from __future__ import annotations

import itertools
from typing import Iterable


class Schedule:
    """The steps after which one kind of thing happened."""

    def __init__(self) -> None:
        self.happened: list[int] = []
        self._ran: list[int] = []
        self._happened_at_end = False

    def note(self, step: int, has_happened: bool) -> None:
        """Take in what lay between this step's end and the next one's."""
        self._ran.append(step)
        if has_happened:
            self.happened.append(step)

    def end(self, has_happened: bool) -> None:
        """Take in what followed the last step."""
        self._happened_at_end = has_happened

    def count(self, steps: int, periods: Iterable[int]) -> int:
        """Return how often it happens in a run of this length."""
        period = self.known_period(periods)
        count = len(self.happened)
        if period:
            first = next(step for step in self.happened if step > 1 or (self.happened[-1] - step) % period == 0)
            count = max(len(range(first, steps, period)), count)
        return count + self._happened_at_end

    def known_period(self, periods: Iterable[int]) -> int | None:
        """Return the period, unless it only happens to fit a single occasion, such as the save of a best score."""
        period = self.period(periods)
        is_by_chance = period and len(self.happened) == 1 and _oddness(period, self.happened[0]) == 2
        return None if is_by_chance else period

    def period(self, periods: Iterable[int]) -> int | None:
        """Return the shortest period, of these and its own gaps, that began at the start and fits each real step."""
        happened = [step for step in self.happened if step > 1] or self.happened  # many scripts also begin with one
        if not happened:
            return None
        gaps = [after - before for before, after in zip([0, *happened], happened)]
        if len(gaps) > 1 and abs(gaps[0] - gaps[1]) <= 1 < gaps[1]:
            return gaps[1]
        first = happened[0]
        candidates = sorted({1, *periods, *gaps} - {0}, key=lambda one: (_oddness(one, first), one))
        starts = [2, first] if len(happened) > 1 else [2]  # it takes two occasions to show that it begins late
        for start, period in itertools.product(starts, candidates):
            ran = [step for step in self._ran if step >= start]
            if [step for step in ran if (step - happened[-1]) % period == 0] == happened:
                return period
        return None


def _oddness(period: int, first: int) -> int:
    """Rank a period by how well it explains the step at which something first happened."""
    if (first + 1) % period <= 2:
        return 0
    if period % first == 0:  # `epoch % 50 == 0` holds at the first epoch's end
        return 1
    return 2
