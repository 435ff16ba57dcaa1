"""Looking at the job's processes, rank by rank."""

import time
from collections import defaultdict
from typing import NamedTuple

from preflight.process import RunningCommand
from preflight.runner import events, tree
from preflight.runner.segments import Segments
from preflight.runner.stats import RankSample, RunStats

WALK_SECONDS = 0.05
BUSY_SHARE = 0.04  # of the time, at most, goes into walking page tables

Rank = int | None  # 0 or 1 for the two watched ranks; None for the processes outside all ranks


class _Walk(NamedTuple):
    """What only a walk through the page tables shows of one group of processes."""

    children: int = 0
    segments: int = 0
    pinned: int = 0


class Watcher:
    """Sorts the command's processes into ranks, and tells the statistics what they hold and what they say."""

    def __init__(self, command: RunningCommand, stats: RunStats, segments: Segments) -> None:
        self.stats = stats
        self.groups: dict[Rank, list[int]] = {}  # process ids, with the one that trains first
        self.walks = 0
        self.questions: list[events.Message] = []  # whose senders hold still until they are answered
        self._command, self._segments = command, segments
        self._message_count = self._scans = 0
        self._roots: dict[int, Rank] = {}  # a process's descendants are of its rank, unless they say otherwise
        self._trainers: dict[int, int] = {}  # by rank
        self._counted: dict[int, int] = {}  # by process, the RAM that it counts and does not hold
        self._parents: dict[int, int] = {}
        self._last: dict[Rank, _Walk] = {}
        self._before_last: dict[Rank, _Walk] = {}
        self._shm_files = 0
        self._next_walk = 0.0

    def look(self) -> None:
        """Look once. Sizes are read before messages, so a copy that a rank has announced is never taken for RAM."""
        if time.monotonic() >= self._next_walk:
            self._walk()
        groups = self.groups
        own = {rank: tree.own_bytes(pids[0]) for rank, pids in groups.items()}
        if self.listen():  # the groups have changed, so these sizes would be given to the wrong ones
            return
        looks = {rank: self._look_at(rank, size) for rank, size in own.items() if size}
        outside = looks.pop(None, RankSample(0))
        ranks = {rank: look for rank, look in looks.items() if rank is not None}
        self.stats.on_sample(ranks, outside.own + outside.children, self._shm_files)

    def _look_at(self, rank: Rank, own: int) -> RankSample:
        last = self._last.get(rank, _Walk())
        counted, *of_children = (self._counted.get(pid, 0) for pid in self.groups[rank])
        # Between fork and exec, or while a process ends, a page can count twice. That never lasts two walks.
        children = min(last.children, self._before_last.get(rank, _Walk()).children)
        return RankSample(own + last.pinned + counted, children + sum(of_children), last.segments)

    def listen(self) -> bool:
        """Hand the new messages to the statistics, and say whether a process has changed its part."""
        messages = self._command.results()[self._message_count :]
        self._message_count += len(messages)
        before = (dict(self._roots), dict(self._trainers), self._scans)
        for message in messages:
            self._on_message(events.decode(message))
        if before == (self._roots, self._trainers, self._scans):
            return False
        self._next_walk, self._last, self._before_last = 0.0, {}, {}
        return True

    def _on_message(self, message: events.Message) -> None:
        self.stats.on_event(message)
        pid, event, rank = message.pid, message.event, message.rank and 1
        if isinstance(event, events.FirstStepsEnded | events.SaveEnded):
            self.questions.append(message)
        if isinstance(event, events.ScanEnded):
            self._scans += 1
        if isinstance(event, events.ShmFileCreated):
            self._segments.note_created(event.path)
        if isinstance(event, events.RamCounted):
            self._counted[pid] = event.counted_bytes
        if isinstance(event, events.RankResigned):
            self._roots[pid] = None
        if isinstance(event, events.RankJoined):
            self._roots[pid] = rank
        if isinstance(event, events.RankJoined | events.TrainingBegan) and rank is not None:
            self._trainers[rank] = pid

    def _walk(self) -> None:
        started = time.thread_time()
        self.groups = self._sorted_processes()
        self._before_last, self._last = self._last, {}
        earlier: list[int] = []
        earlier_segments = 0
        for rank in (0, 1, None):
            if pids := self.groups.get(rank):
                earlier += pids
                shared = self._segments.look(earlier)
                pinned = min(shared.mapped, tree.resident_shared_bytes(pids[0]))
                self._last[rank] = _Walk(_children_bytes(pids), max(shared.segments - earlier_segments, 0), pinned)
                earlier_segments, self._shm_files = shared.segments, shared.files
        self.walks += 1
        self._next_walk = time.monotonic() + max((time.thread_time() - started) / BUSY_SHARE, WALK_SECONDS)

    def _sorted_processes(self) -> dict[Rank, list[int]]:
        pids = [process.pid for process in self._command.processes()]
        for pid in pids:
            if pid not in self._parents:  # kept, since an orphan gets a new parent
                self._parents[pid] = tree.parent_of(pid)
        groups: dict[Rank, list[int]] = defaultdict(list)
        for pid in pids:
            groups[self._rank_of(pid)].append(pid)
        for rank, members in groups.items():
            trainer = None if rank is None else self._trainers.get(rank)
            members.sort(key=lambda pid: (pid == trainer, tree.own_bytes(pid)), reverse=True)
        return dict(groups)

    def _rank_of(self, pid: int) -> Rank:
        for _ in self._parents:  # a process id that is used again could close a loop
            if pid in self._roots or pid not in self._parents:
                break
            pid = self._parents[pid]
        return self._roots.get(pid)


def _children_bytes(pids: list[int]) -> int:
    """Return what the others add to the first."""
    if len(pids) == 1:
        return 0
    before = tree.own_bytes(pids[0])
    return max(tree.tree_bytes(pids) - max(before, tree.own_bytes(pids[0])), 0)
