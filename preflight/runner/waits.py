"""The moments at which the supervisor waits for the job, or the job for the supervisor."""

import json
import os
import time

from preflight.records.units import MiB
from preflight.runner import events, tree
from preflight.runner.agent.barrier import IDLE_SECONDS
from preflight.runner.agent.channel import answer_name
from preflight.runner.saves import SaveLog
from preflight.runner.watcher import Watcher

QUIET_SECONDS = 0.5  # without growth or work after the first steps: the workers have filled their queues
MOST_SETTLING_SECONDS = 15.0
EXIT_SECONDS = 3.0  # for a launcher to pass an exit code on


class Settling:
    """The wait after rank 0's first steps: for the second rank's, and for the workers to fill their queues."""

    def __init__(self, watcher: Watcher, event: type) -> None:
        """`event` is what each rank sends when it has come that far."""
        self._watcher, self._event = watcher, event
        self._began = self._busy_at = time.monotonic()
        self._walks = watcher.walks
        self._most = 0

    def is_over(self) -> bool:
        """Say whether there is no more to wait for."""
        stats, groups, now = self._watcher.stats, self._watcher.groups, time.monotonic()
        pids = [*groups.get(0, ()), *groups.get(1, ())]
        held = stats.first.now + stats.second.now
        workers = [*groups.get(0, ())[1:], *groups.get(1, ())[1:]]
        is_second_behind = 1 in groups and not stats.second.has(self._event)
        if held > self._most + MiB or any(map(tree.is_working, pids if is_second_behind else workers)):
            self._most, self._busy_at = max(self._most, held), now
        if is_second_behind:
            self._began, self._walks = now, self._watcher.walks
            return now > self._busy_at + IDLE_SECONDS
        is_quiet = not workers or now > self._busy_at + QUIET_SECONDS or stats.first.has_settled
        return (is_quiet and self._watcher.walks >= self._walks + 2) or now > self._began + MOST_SETTLING_SECONDS


class Exiting:
    """The wait after rank 0's script has ended. What a job script does next is not part of the run."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._processes = len(watcher.stats.all(events.ProcessStarted))
        self._ended_at = self._lived_at = time.monotonic()

    def is_over(self) -> bool:
        """Say whether the launcher has had its time to end."""
        stats, groups, now = self._watcher.stats, self._watcher.groups, time.monotonic()
        if 1 in groups and any(map(tree.is_working, groups[1])):
            self._ended_at = now
        if any(tree.own_bytes(groups[rank][0]) for rank in (0, 1) if rank in groups):
            self._lived_at = now
            return now > self._ended_at + MOST_SETTLING_SECONDS
        return now > self._lived_at + EXIT_SECONDS or len(stats.all(events.ProcessStarted)) > self._processes


def wait_at_the_end(watcher: Watcher) -> Settling | Exiting | None:
    """Return what is left to wait for, once rank 0 is done."""
    stats = watcher.stats
    if stats.first.has(events.Finished):
        return Settling(watcher, events.Finished)
    return Exiting(watcher) if stats.first.has(events.ScriptEnded) and not stats.has(events.ErrorRaised) else None


class Answers:
    """Lets the ranks go on that have asked something."""

    def __init__(self, watcher: Watcher, saves: SaveLog, folder: str) -> None:
        self._watcher, self._saves, self._folder = watcher, saves, folder
        self._settling: Settling | None = None

    def give(self) -> None:
        """Answer each question that can be answered by now."""
        questions, stats = self._watcher.questions, self._watcher.stats
        if stats.first.has(events.FirstStepsEnded) and not stats.first.has_settled:
            self._settling = self._settling or Settling(self._watcher, events.FirstStepsEnded)
            stats.first.has_settled = stats.second.has_settled = self._settling.is_over()
        is_second_ahead = not stats.first.has(events.FirstStepsEnded) and stats.first.has(events.ScriptEnded)
        for question in list(questions):
            if isinstance(question.event, events.SaveEnded):
                self._answer(question, self._saves.on_save(question.event))
            elif stats.first.has_settled or is_second_ahead:
                self._answer(question, None)

    def _answer(self, question: events.Message, answer: object) -> None:
        self._watcher.questions.remove(question)
        path = os.path.join(self._folder, answer_name(question.pid))
        with open(f"{path}.new", "w", encoding="utf-8") as file:
            json.dump(answer, file)
        os.rename(f"{path}.new", path)
