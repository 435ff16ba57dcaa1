"""Following what a rehearsal's saves leave on the disk, and whether the script would resume from them."""

import re
import time
from typing import NamedTuple

from preflight.records.units import MiB
from preflight.runner import events
from preflight.runner.sandbox import Sandbox
from preflight.runner.sandbox.areas import is_inside
from preflight.runner.stats import RunStats

MOST_SAVES, MOST_SECONDS = 12, 20.0  # in a row, by which most scripts have begun to delete old checkpoints
LEAST_SAVES = 4  # however slow they are
NOTABLE_BYTES = 256 * MiB  # a run that would keep no more than this is not worth another save
CLOCK_SLACK_SECONDS = 0.05  # a file's time is coarser than the clock

_CACHES = re.compile(r"/(\.cache|\.triton|\.nv|__pycache__|torchinductor_[^/]*)/")


class Save(NamedTuple):
    """The disk after one save."""

    step: int
    is_checkpoint: bool
    written: dict[str, int]  # the files of this save, with their sizes on all ranks together
    kept: dict[str, int]  # all that training has left


class SaveLog:
    """The saves that really happened."""

    def __init__(self, sandbox: Sandbox, stats: RunStats, may_restart: bool) -> None:
        self.saves: list[Save] = []
        self.looks_for_one = False  # at its start, the script looked where the first has since been written
        self.can_restart = False
        self._sandbox, self._stats, self._may_restart = sandbox, stats, may_restart
        self._first_at: dict[bool, float] = {}  # of a checkpoint, and of any other save
        self._last_at = 0.0

    def on_save(self, event: events.SaveEnded) -> bool:
        """Take in a save, while the script holds still. Say whether the next one must be seen too."""
        began = self._stats.first.all(events.TrainingBegan)[0].time - CLOCK_SLACK_SECONDS
        save = Save(event.step, event.is_checkpoint, self._files(self._last_at or began), self._files(began))
        gain = sum(save.kept.values()) - (sum(self.saves[-1].kept.values()) if self.saves else 0)
        self.saves.append(save)
        seen = sum(one.is_checkpoint == save.is_checkpoint for one in self.saves)
        if seen == 1 and save.is_checkpoint:
            self.looks_for_one = self._may_restart and self._has_looked_for(save)
            self.can_restart = self.looks_for_one and self._sandbox.take_snapshot()
        self._last_at = time.time() - CLOCK_SLACK_SECONDS / 5
        has_time = (
            seen < MOST_SAVES
            and self._last_at < self._first_at.setdefault(save.is_checkpoint, self._last_at) + MOST_SECONDS
        )
        return (has_time or seen < LEAST_SAVES) and gain * event.saves_ahead > NOTABLE_BYTES

    def _files(self, since: float) -> dict[str, int]:
        """What only the second rank wrote stands for the shards of the ranks that did not run."""
        first, second = (
            {one.path for one in rank.all(events.PathWritten)} for rank in (self._stats, self._stats.second)
        )
        shards, group = second - first, self._stats.last(events.GroupCreated)
        others = max(group.world_size - 1, 1) if group else 1
        return {
            path: size * (others if path in shards else 1)
            for path, size in self._sandbox.files_written(since).items()
            if not _CACHES.search(path)
        }

    def _has_looked_for(self, save: Save) -> bool:
        return any(is_inside(path, sought) for path in save.written for sought in self._stats.sought_paths)
