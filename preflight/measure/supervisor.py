"""Running the rank, looking at it until there is a reason to stop, and cleaning up after it."""

import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from preflight.live.child import Child, Ending
from preflight.measure import tree
from preflight.measure.guard import Guard
from preflight.measure.launch import Rank
from preflight.measure.segments import Segments, Shared
from preflight.measure.tally import Tally
from preflight.records.units import MiB

POLL_SECONDS = 0.01
REVIEW_SECONDS = 0.1
BUSY_SHARE = 0.2  # of the time, at most, goes into walking the tree's page tables
QUIET_SECONDS = 0.5  # without growth or work after the last step: the workers have filled their queues
MOST_SETTLING_SECONDS = 15.0

Reason = Literal["finished", "ended", "fails", "memory", "time"]


class Limits(NamedTuple):
    steps: int
    seconds: float
    free_ram: Callable[[], int]


def supervise(rank: Rank, limits: Limits, tally: Tally, review: Callable[[], bool]) -> tuple[Reason, Ending]:
    """`review` is called every so often, and says whether the verdict is already a certain failure."""
    segments = Segments()
    argument = {"argv": rank.argv, "steps": limits.steps}
    child = Child(rank.python, "measure", argument, rank.variables)
    watcher = _Watcher(child, tally, segments)
    child.before_killing, child.after_killing = watcher.look_last, watcher.clean
    with child:
        with Guard(limits.free_ram, child.freeze) as guard:
            reason = _watch(watcher, guard, time.monotonic() + limits.seconds, review)
        return reason, child.wait(0)


def _watch(watcher: "_Watcher", guard: Guard, deadline: float, review: Callable[[], bool]) -> Reason:
    next_review = 0.0
    while True:
        is_running = watcher.child.is_running
        watcher.look()
        now, is_finished = time.monotonic(), "finished" in watcher.tally.heard
        if is_finished and (watcher.has_settled() or guard.has_tripped or now > deadline or not is_running):
            return "finished"
        if guard.has_tripped:
            return "memory"
        if not is_running:
            return "ended"
        if now > deadline:
            return "time"
        if now > next_review:
            next_review = now + REVIEW_SECONDS
            if review() and not is_finished and "error" not in watcher.tally.heard:
                return "fails"
        time.sleep(POLL_SECONDS)


class _Watcher:
    def __init__(self, child: Child, tally: Tally, segments: Segments) -> None:
        self.child, self.tally, self._segments = child, tally, segments
        self._heard = 0
        self._pids: list[int] = []
        self._children = [0, 0]  # the last two looks
        self._shared = Shared()
        self._pinned = 0
        self._next_walk = self._finished_at = self._busy_at = 0.0
        self._most = self._last_walks = 0

    def look(self) -> None:
        """Its size is read before its messages, so a branch or a move that it has announced is never missed."""
        if time.monotonic() >= self._next_walk:
            self._walk()
        own = tree.own_bytes(self._rank_pid())
        self._listen()
        if own:
            # Between fork and exec, or while a process ends, a page can count twice. That never lasts two looks.
            self.tally.see(own + self._pinned, min(self._children), self._shared)

    def _listen(self) -> None:
        for message in self.child.results()[self._heard :]:
            self._heard += 1
            self.tally.hear(message)
            if "shm_file" in message:
                self._segments.note_created(message["shm_file"])

    def _rank_pid(self) -> int:
        """A wrapper such as `uv run` is the child, and the rank is below it."""
        pid: int = self.tally.heard.get("pid", 0)
        return pid if pid in self._pids else self._pids[0]

    def _walk(self) -> None:
        started = time.thread_time()
        self._pids = [process.pid for process in self.child.processes()]
        self._shared = self._segments.look(self._pids)
        rank, children = self._rank_pid(), 0
        self._pinned = min(self._shared.mapped, tree.resident_shared_bytes(rank))
        if len(self._pids) > 1:
            before = tree.own_bytes(rank)
            children = max(tree.tree_bytes(self._pids) - max(before, tree.own_bytes(rank)), 0)
        self._children = [self._children[1], children]
        self._next_walk = time.monotonic() + (time.thread_time() - started) / BUSY_SHARE
        self._last_walks += "finished" in self.tally.heard

    def has_settled(self) -> bool:
        now = time.monotonic()
        self._finished_at, self._busy_at = self._finished_at or now, self._busy_at or now
        is_working = any(b"State:\tS" not in tree.read_proc(pid, "status") for pid in self._pids[1:])
        if self.tally.now > self._most + MiB or is_working:
            self._most, self._busy_at = max(self._most, self.tally.now), now
        is_quiet = self._last_walks >= 2 and (len(self._pids) == 1 or now > self._busy_at + QUIET_SECONDS)
        return is_quiet or now > self._finished_at + MOST_SETTLING_SECONDS

    def look_last(self) -> None:
        self._segments.look([process.pid for process in self.child.processes()])

    def clean(self) -> None:
        self._listen()
        self._segments.remove()
