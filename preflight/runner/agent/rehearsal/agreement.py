"""Having both watched ranks make the same jumps, so that their collectives can be compared."""

from __future__ import annotations

import os

from .. import barrier
from ..channel import in_folder, publish, published, slot
from ..observers import journal
from .timeline import Limit

MOST_FAILURES = 8  # in a row, after which each rank goes its own way


class Agreement:
    """Each rank proposes how far it can jump. The first to decide does so for both."""

    def __init__(self) -> None:
        self._number = self._failures = 0

    def limits(self, place: tuple[int, int], own: list[Limit]) -> list[Limit]:
        """Return the limits that hold for both ranks, which must be at the same place in the run."""
        if not barrier.has_partner() or self._failures > MOST_FAILURES:
            return own
        self._number += 1
        publish(f"proposal-{self._number}-{slot()}", [place, own])
        theirs_name, decision_name = f"proposal-{self._number}-{1 - slot()}", f"decision-{self._number}"
        barrier.wait_unless_awaited(lambda: os.path.exists(in_folder(theirs_name)))
        theirs = published(theirs_name)
        is_aligned = theirs and theirs[0] == list(place) and [one[0] for one in theirs[1]] == [one.ticks for one in own]
        publish(decision_name, [_least(a, Limit(*b)) for a, b in zip(own, theirs[1])] if is_aligned else None)
        if decided := published(decision_name):
            self._failures = 0
            return [Limit(*limit) for limit in decided]
        self._failures += 1
        if self._failures > MOST_FAILURES:
            journal.note(journal.JOINED if journal.is_suspended() else journal.STOP)
        return [limit._replace(rounds=0) for limit in own]


def _least(one: Limit, other: Limit) -> Limit:
    known = [rounds for rounds in (one.rounds, other.rounds) if rounds is not None]
    return Limit(one.ticks, min(known, default=None))
