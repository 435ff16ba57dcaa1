"""Running the launch command once, and looking at it until there is a reason to stop."""

import os
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from preflight.process import Ending, RunningCommand
from preflight.records.units import MiB
from preflight.runner import tree, virtual_gpu
from preflight.runner.agent.barrier import IDLE_SECONDS
from preflight.runner.agent.channel import FOLDER, Settings
from preflight.runner.events import ErrorRaised, Finished
from preflight.runner.sandbox import Sandbox, programs
from preflight.runner.sandbox.held_back import Interference
from preflight.runner.sandbox.limits import Guard, free_ram_reader
from preflight.runner.spec import RunSpec
from preflight.runner.stats import RunStats
from preflight.runner.watcher import Watcher

_AGENT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "agent")
SITE = os.path.join(_AGENT, "site")
PATH_KEEPER = os.path.join(_AGENT, "libagent.so")

POLL_SECONDS = 0.02
REVIEW_SECONDS = 0.25
QUIET_SECONDS = 0.5  # without growth or work after the last step: the workers have filled their queues
MOST_SETTLING_SECONDS = 15.0

Reason = Literal["finished", "ended", "stopped", "memory", "disk", "time"]
ShouldStop = Callable[[RunStats], bool]


class RunResult(NamedTuple):
    """What one run showed."""

    reason: Reason  # why it ended
    ending: Ending
    stats: RunStats
    files_read: set[str]
    faults: tuple[str, ...]  # what went wrong inside the virtual GPU
    discarded: str | None  # a line on the writes that were thrown away
    interference: Interference = Interference()

    @property
    def held_back(self) -> str | None:
        """A line on the requests and signals that went nowhere."""
        return self.interference.summary


def run(spec: RunSpec, should_stop: ShouldStop = lambda stats: False) -> RunResult:
    """Run the command in the sandbox, and leave nothing of it behind.

    `should_stop` is asked a few times a second. Raises InputError if the command cannot be started safely.
    """
    options, stats = spec.options, RunStats(spec.layout.nproc)
    cycle_batches = options.steps * spec.batches_per_step if options.cycle else 0
    settings = Settings(options.steps, cycle_batches, spec.hardware.gpu, spec.watched_ranks)
    with Sandbox(options.keep_writes, spec.env, options.allow_network) as sandbox:
        folder = os.path.join(sandbox.folder, "run")
        os.mkdir(folder)
        sandbox.verify([spec.python], spec.env)
        env = sandbox.variables(_with_agent(_with_hardware(spec, folder), spec, folder))
        with RunningCommand(sandbox.command(spec.command, env), folder, settings._asdict(), env) as command:
            sandbox.adopt(command.pid)
            watcher = Watcher(command, stats, sandbox.segments)

            def look_last() -> None:
                pids = [process.pid for process in command.processes()]
                watcher.listen()
                sandbox.segments.look(pids)

            command.before_killing = look_last
            with Guard(options.free_ram or free_ram_reader(), sandbox.is_full, command.freeze) as guard:
                reason = _watch(command, watcher, guard, time.monotonic() + options.seconds, should_stop)
            ending = command.wait(0)
        faults = virtual_gpu.faults(folder)
        files_read, interference = sandbox.files_read(), sandbox.interference()
    return RunResult(reason, ending, stats, files_read, faults, sandbox.summary, interference)


def _with_hardware(spec: RunSpec, folder: str) -> dict[str, str]:
    hardware = spec.hardware
    if hardware.gpu == "real":
        return spec.env
    if hardware.gpu == "none":
        return spec.env | {"CUDA_VISIBLE_DEVICES": ""}
    return spec.env | virtual_gpu.environment(hardware.gpus, folder, hardware.cpus, hardware.overhead, spec.env)


def _with_agent(env: dict[str, str], spec: RunSpec, folder: str) -> dict[str, str]:
    """Add the variables that bring the agent into every Python process. It reports through `folder`."""
    first_entries = {"PYTHONPATH": SITE, "PATH": programs.write(folder, spec.layout)}
    if os.path.exists(PATH_KEEPER):  # by a link, since the loader splits its variable at spaces
        first_entries["LD_PRELOAD"] = os.path.join(folder, os.path.basename(PATH_KEEPER))
        os.symlink(PATH_KEEPER, first_entries["LD_PRELOAD"])
    env = env | {FOLDER: folder, "PREFLIGHT_SITE": SITE}
    for name, first in first_entries.items():
        env[name] = os.pathsep.join(filter(None, [first, env.get(name)]))
    return env


def _watch(command: RunningCommand, watcher: Watcher, guard: Guard, deadline: float, should_stop: ShouldStop) -> Reason:
    stats, settling, next_review = watcher.stats, None, 0.0
    while True:
        is_running = command.is_running or _has_living_rank(watcher)
        watcher.look()
        now = time.monotonic()
        if stats.first.has(Finished):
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
            if should_stop(stats) and not settling and not stats.has(ErrorRaised):
                return "stopped"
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
        stats, groups, now = self._watcher.stats, self._watcher.groups, time.monotonic()
        pids = [*groups.get(0, ()), *groups.get(1, ())]
        held = stats.first.now + stats.second.now
        if held > self._most + MiB or any(map(tree.is_working, pids)):
            self._most, self._busy_at = max(self._most, held), now
        if 1 in groups and not stats.second.has(Finished):
            self._began, self._walks = now, self._watcher.walks
            return now > self._busy_at + IDLE_SECONDS
        has_workers = any(len(groups.get(rank, ())) > 1 for rank in (0, 1))
        is_quiet = not has_workers or now > self._busy_at + QUIET_SECONDS
        return (is_quiet and self._watcher.walks >= self._walks + 2) or now > self._began + MOST_SETTLING_SECONDS
