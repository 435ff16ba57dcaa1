"""Running the launch command, and looking at it until there is a reason to stop."""

import os
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from preflight.process import Ending, RunningCommand
from preflight.runner import events, journals, tree, virtual_gpu
from preflight.runner.agent.channel import FOLDER, Settings
from preflight.runner.sandbox import Sandbox, programs
from preflight.runner.sandbox.held_back import Interference
from preflight.runner.sandbox.limits import Guard, free_ram_reader
from preflight.runner.saves import Save, SaveLog
from preflight.runner.spec import RunSpec
from preflight.runner.stats import RunStats
from preflight.runner.waits import Answers, Exiting, Settling, wait_at_the_end
from preflight.runner.watcher import Watcher

_AGENT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "agent")
SITE = os.path.join(_AGENT, "site")
PATH_KEEPER = os.path.join(_AGENT, "libagent.so")

POLL_SECONDS = 0.02
REVIEW_SECONDS = 0.25
RESUMED_STEPS = 2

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
    collectives: tuple[list[journals.Entry], list[journals.Entry]] = ([], [])  # of both ranks
    saves: tuple[Save, ...] = ()
    looks_for_checkpoint: bool = False
    restart: "RunResult | None" = None  # the run that was started from the first save

    @property
    def held_back(self) -> str | None:
        """A line on the requests and signals that went nowhere."""
        return self.interference.summary


def run(
    spec: RunSpec, should_stop: ShouldStop = lambda stats: False, on_restart: ShouldStop = lambda stats: False
) -> RunResult:
    """Run the command in the sandbox, and leave nothing of it behind.

    `should_stop` is asked a few times a second, and `on_restart` in its place once the command has been started again.
    Raises InputError if the command cannot be started safely.
    """
    options = spec.options
    with Sandbox(options.keep_writes, spec.env, options.allow_network) as sandbox:
        sandbox.verify([spec.python], spec.env)
        result, can_restart = _run_in(sandbox, "run", spec, should_stop)
        if can_restart and result.reason in ("finished", "ended") and not result.stats.has(events.ErrorRaised):
            sandbox.forget_what_was_held()
            with sandbox.as_in_snapshot():
                brief = spec._replace(options=options._replace(steps=RESUMED_STEPS, cycle=False))
                result = result._replace(restart=_run_in(sandbox, "restart", brief, on_restart)[0])
    return result._replace(discarded=sandbox.summary)


def _run_in(sandbox: Sandbox, name: str, spec: RunSpec, should_stop: ShouldStop) -> tuple[RunResult, bool]:
    """Run the command once. Say too whether the sandbox now has a checkpoint to start it again from."""
    options, stats = spec.options, RunStats(spec.layout.nproc)
    folder = os.path.join(sandbox.folder, name)
    os.mkdir(folder)
    env = sandbox.variables(_with_agent(_with_hardware(spec, folder), spec, folder))
    saves = SaveLog(sandbox, stats, spec.may_restart)
    with RunningCommand(sandbox.command(spec.command, env), folder, _settings(spec)._asdict(), env) as command:
        sandbox.adopt(command.pid)
        watcher = Watcher(command, stats, sandbox.segments)

        def look_last() -> None:
            pids = [process.pid for process in command.processes()]
            watcher.listen()
            sandbox.segments.look(pids)

        command.before_killing = look_last
        with Guard(options.free_ram or free_ram_reader(), sandbox.is_full, command.freeze) as guard:
            deadline = time.monotonic() + options.seconds
            reason = _watch(command, watcher, Answers(watcher, saves, folder), guard, deadline, should_stop)
        ending = command.wait(0)
    result = RunResult(
        reason=reason,
        ending=ending,
        stats=stats,
        files_read=sandbox.files_read(),
        faults=virtual_gpu.faults(folder),
        discarded=None,
        interference=sandbox.interference(),
        collectives=journals.read(folder),
        saves=tuple(saves.saves),
        looks_for_checkpoint=saves.looks_for_one,
    )
    return result, saves.can_restart


def _settings(spec: RunSpec) -> Settings:
    return Settings(
        steps=spec.options.steps,
        gpu=spec.hardware.gpu,
        watched_ranks=spec.watched_ranks,
        may_shorten=spec.options.may_shorten and not spec.options.cycle,
        nnodes=spec.layout.nnodes,
        cards=len(spec.hardware.gpus),
        rehearses=spec.options.cycle,
        walks_until=spec.walks_until,
        whole_evaluations_until=spec.whole_evaluations_until,
    )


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


def _watch(
    command: RunningCommand, watcher: Watcher, answers: Answers, guard: Guard, deadline: float, should_stop: ShouldStop
) -> Reason:
    stats, next_review = watcher.stats, 0.0
    last_wait: Settling | Exiting | None = None
    while True:
        is_running = command.is_running or _has_living_rank(watcher)
        watcher.look()
        answers.give()
        now = time.monotonic()
        last_wait = last_wait or wait_at_the_end(watcher)
        if guard.lacking and not last_wait:
            return guard.lacking
        if not is_running and not stats.first.has(events.Finished):
            return "ended"
        if last_wait and (last_wait.is_over() or guard.lacking or now > deadline or not is_running):
            return "finished"
        if now > deadline:
            return "time"
        if now > next_review:
            if should_stop(stats) and not last_wait and not stats.has(events.ErrorRaised):
                return "stopped"
            next_review = time.monotonic() + REVIEW_SECONDS
        time.sleep(POLL_SECONDS)


def _has_living_rank(watcher: Watcher) -> bool:
    """A job script may start its ranks in the background, and end."""
    return any(tree.own_bytes(pid) for pid in watcher.groups.get(0, ())[:1])
