"""Taking an evaluation to its last batch without running all the others."""

from __future__ import annotations

from typing import Any

from ...events import Jumped
from .. import frames
from ..channel import send
from ..observers import journal
from . import counters
from .agreement import Agreement
from .feeds import Feed
from .listening import Listener
from .memories import Memories
from .timeline import Timeline

WHOLE_BATCHES = 12  # a first evaluation of no more than these is simply run
WATCHED_BATCHES = 6  # of a first evaluation, which show whether it grows
GIVEN_UP_BATCHES = 40  # it goes on for real if nothing could be skipped by then


class Evaluation:
    """One loop, over a loader or not, in which the model does not train."""

    def __init__(self, feed: Feed | None, step: int, agreement: Agreement, is_first: bool) -> None:
        self.feed = feed
        self._step, self._agreement, self._is_first = step, agreement, is_first
        self._timeline, self._listener = Timeline(-1, ticks_to_learn=2), Listener()
        self._memories = Memories("evaluation") if is_first else None
        self._collectives = journal.count()
        self._real_batches = 0

    def before_batch(self, iterator: Any) -> None:
        """Take in a batch that its loader is about to give."""
        assert self.feed
        if self._is_first and (self.feed.data.length or WHOLE_BATCHES + 1) <= WHOLE_BATCHES:
            return
        if self._real_batches + 1 == WATCHED_BATCHES:
            self.feed.scan(iterator)
        self.go_on()

    @property
    def batches(self) -> int:
        """How many it has come through, with those that were skipped."""
        return self._timeline.tick + 1

    def go_on(self) -> None:
        """Jump to the next batch that must run, once the loop is known."""
        if self._real_batches > GIVEN_UP_BATCHES:
            return
        self._real_batches += 1
        running = frames.own_frames()
        heard = self._listener.take(running)
        if self._memories:
            self._memories.observe(heard.kept, 0)
        found = counters.find(running)
        if self.feed and not any(counter is self.feed for counter in found.values()):
            found["feed"] = self.feed
        self._timeline.observe(found, heard.marks)
        self._jump()
        self._timeline.release()

    def _jump(self) -> None:
        limit = self._timeline.limits()[0]
        is_new = self._real_batches < WATCHED_BATCHES
        if self._memories and (is_new or self._memories.needs_more_ticks(self._timeline.horizon())):
            limit = limit._replace(rounds=0)
        if journal.count() > self._collectives:  # the other rank must evaluate too
            limit = self._agreement.limits((self._step, self._timeline.tick), [limit])[0]
        if self._real_batches <= 2:  # DDP broadcasts only for the first; any later collective may come again
            self._collectives = journal.count()
        if limit.rounds is None and self.feed:
            self.feed.end_soon()
        elif limit.rounds:
            if self._memories:
                self._memories.skip(0, limit.rounds)
                self._memories.report(self._timeline.tick + limit.rounds)
            send(Jumped(self._step, self._timeline.jump(0, limit.rounds), is_evaluation=True))
