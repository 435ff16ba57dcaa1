"""Running the launch command once, and looking at it until there is a reason to stop."""

import os
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from preflight.live.child import Ending, RunningCommand
from preflight.measure import tree, virtual
from preflight.measure.agents.channel import Settings
from preflight.measure.agents.meeting import IDLE_SECONDS
from preflight.measure.guard import Guard
from preflight.measure.hardware import Hardware
from preflight.measure.launch import LaunchPlan
from preflight.measure.options import RunOptions
from preflight.measure.scratch import Scratch
from preflight.measure.tally import Tally
from preflight.measure.watcher import Watcher
from preflight.records.units import MiB

POLL_SECONDS = 0.02
REVIEW_SECONDS = 0.25
QUIET_SECONDS = 0.5  # without growth or work after the last step: the workers have filled their queues
MOST_SETTLING_SECONDS = 15.0

Reason = Literal["finished", "ended", "fails", "memory", "disk", "time"]
Review = Callable[[Tally], bool]  # called every so often; says whether the verdict is already a certain failure


class Attempt(NamedTuple):
    """One run of the launch command."""

    reason: Reason  # why it ended
    ending: Ending
    tally: Tally
    faults: tuple[str, ...]  # what went wrong inside the virtual GPU
    discarded: str | None  # a line on the writes that were thrown away


def supervise(plan: LaunchPlan, hardware: Hardware, options: RunOptions, watched_ranks: int, review: Review) -> Attempt:
    """Run the command in scratch space, and leave nothing of it behind."""
    tally = Tally(plan.job.launch.nproc)
    cycle_batches = options.steps * plan.job.train.grad_accum if options.cycle else 0
    settings = Settings(options.steps, cycle_batches, hardware.gpu, watched_ranks)
    with Scratch(options.keep_writes, plan.env) as scratch:
        folder = os.path.join(scratch.folder, "run")
        os.mkdir(folder)
        scratch.verify([plan.python], plan.env)
        env = scratch.variables(plan.variables(folder, hardware.variables(folder, plan.env)))
        with RunningCommand(scratch.command(plan.command, env), folder, settings._asdict(), env) as command:
            scratch.adopt(command.pid)
            watcher = Watcher(command, tally, scratch.segments)

            def look_last() -> None:
                pids = [process.pid for process in command.processes()]
                watcher.listen()
                scratch.segments.look(pids)
                scratch.note_open_files(pids)

            command.before_killing = look_last
            with Guard(options.free_ram, scratch.is_full, command.freeze) as guard:
                reason = _watch(command, watcher, guard, time.monotonic() + options.seconds, review)
            ending = command.wait(0)
        faults = virtual.faults(folder)
    return Attempt(reason, ending, tally, faults, scratch.summary)


def _watch(command: RunningCommand, watcher: Watcher, guard: Guard, deadline: float, review: Review) -> Reason:
    tally, settling, next_review = watcher.tally, None, 0.0
    while True:
        is_running = command.is_running or _has_living_rank(watcher)
        watcher.look()
        now = time.monotonic()
        if "finished" in tally.first.heard:
            settling = settling or _Settling(watcher)
            if settling.is_over() or guard.lacking or now > deadline or not is_running:
                return "finished"
        elif guard.lacking:
            return guard.lacking
        elif not is_running:
            return "ended"
        elif now > deadline:
            return "time"
        if now > next_review:
            if review(tally) and not settling and not tally.errors:
                return "fails"
            next_review = time.monotonic() + REVIEW_SECONDS
        time.sleep(POLL_SECONDS)


def _has_living_rank(watcher: Watcher) -> bool:
    """A job script may start its ranks in the background, and end."""
    return any(tree.own_bytes(pid) for pid in watcher.groups.get(0, ())[:1])


class _Settling:
    """The wait after rank 0's last step: for the second rank's, and for the workers to fill their queues."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._began = self._busy_at = time.monotonic()
        self._walks = watcher.walks
        self._most = 0

    def is_over(self) -> bool:
        tally, groups, now = self._watcher.tally, self._watcher.groups, time.monotonic()
        pids = [*groups.get(0, ()), *groups.get(1, ())]
        held = tally.first.now + tally.second.now
        if held > self._most + MiB or any(map(tree.is_working, pids)):
            self._most, self._busy_at = max(self._most, held), now
        if 1 in groups and "finished" not in tally.second.heard:
            self._began, self._walks = now, self._watcher.walks
            return now > self._busy_at + IDLE_SECONDS
        has_workers = any(len(groups.get(rank, ())) > 1 for rank in (0, 1))
        is_quiet = not has_workers or now > self._busy_at + QUIET_SECONDS
        return (is_quiet and self._watcher.walks >= self._walks + 2) or now > self._began + MOST_SETTLING_SECONDS
