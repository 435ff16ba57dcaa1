"""`preflight measure`: running one rank of the real script for a few steps. Linux only."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from preflight import engine
from preflight.job.measured import command_digest, digests, given_values, with_measurement
from preflight.judge import Selection
from preflight.live.child import Ending
from preflight.measure.launch import first_rank
from preflight.measure.supervisor import Limits, Reason, supervise
from preflight.measure.tally import Tally
from preflight.records.capacity import host_capacity, shm_capacity
from preflight.records.context import Context
from preflight.records.job import Job
from preflight.records.measurement import Measurement
from preflight.records.spec import Note
from preflight.records.units import plural, size_text

SOURCE = "the run"

_SETTING_FILES = (".py", ".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini", ".json")


class Run(NamedTuple):
    facts: engine.Facts  # with the values laid over the job
    values: Measurement
    reason: Reason  # why the run ended
    output: str  # the last that the script wrote, if it died or never stepped


def measure(facts: engine.Facts, limits: Limits, say: Callable[[str, str], None]) -> Run:
    """`say` is told the stage that the script is at, and what it holds."""
    request, ctx = facts.request, engine.context_of(facts)
    rank = first_rank(ctx, request.command, request.python)
    named = (word.rpartition("=")[2] for word in (*request.configs, *rank.program))
    files = digests(path for path in named if path.endswith(_SETTING_FILES) and os.path.isfile(path))
    tally = Tally(is_rank=ctx.job.launch.launcher not in ("none", None))

    def values(is_finished: bool) -> Measurement:
        seen = _seen(tally, ctx.job)
        job: dict[str, Any] = {
            "seen": seen,
            "given": given_values(facts.spec, seen),
            "command": command_digest(request.command),
        }
        return Measurement(finished=is_finished, files=files, **(tally.values() | job))

    def review() -> bool:
        say(_stage(tally, limits.steps), f"one rank holds {size_text(tally.now)}")
        return _fails(
            engine.context_of(_with_values(facts, values(False)), is_trial=True), engine.selection_of(request, ctx)
        )

    reason, ending = supervise(rank, limits, tally, review)
    is_finished = reason == "finished" or (reason == "ended" and ending.code == 0 and tally.steps > 0)
    note = _note(reason, ending, tally, limits, is_finished)
    kept = values(is_finished)
    output = ending.output if reason in ("ended", "time") and not is_finished else ""
    return Run(_with_values(facts, kept, note, *_stand_in_notes(tally)), kept, reason, output)


def _stage(tally: Tally, steps: int) -> str:
    if tally.steps >= steps:
        return "letting the workers fill their queues"
    return f"step {tally.steps + 1} of {steps}" if tally.is_training else "starting the script"


def _seen(tally: Tally, job: Job) -> dict[str, Any]:
    """The job keys that the run showed, and those that a check with no launch command needs."""
    heard = tally.heard
    seen: dict[str, Any] = {"launch.nproc": heard.get("spawned", job.launch.nproc), "launch.nnodes": job.launch.nnodes}
    seen |= {"launch.launcher": job.launch.launcher} if job.launch.launcher else {}
    seen |= {"launch.start_method": heard["start_method"]} if "spawned" in heard else {}
    seen |= {"launch.backend": "nccl"} if heard.get("backend") == "nccl" else {}
    if heard.get("gpu_allocated") or "moved_bytes" in heard or heard.get("backend") == "nccl":
        seen["launch.device"] = "cuda"
    elif job.launch.device == "cpu" or (heard.get("has_gpu") and tally.steps):
        seen["launch.device"] = "cpu"
    elif not heard.get("has_gpu"):  # it may have looked for a GPU, and made do without
        seen["launch.device"] = "auto"
    return seen | tally.loader_settings()


def _with_values(facts: engine.Facts, values: Measurement, *notes: Note) -> engine.Facts:
    return facts._replace(spec=with_measurement(replace(facts.spec, notes=facts.spec.notes + notes), values))


def _fails(ctx: Context, selection: Selection) -> bool:
    """On what was measured: a formula's failure is what the user came to have checked."""
    memories = {"memory.host": (ctx.estimates.host, host_capacity), "memory.shm": (ctx.estimates.shm, shm_capacity)}
    for id, (estimate, room_of) in memories.items():
        room = None if selection.reason_to_skip(id) else room_of(ctx.job, ctx.machine)
        if estimate and room and any(term.measured for term in estimate.terms) and room.status(estimate) == "fail":
            return True
    return False


def _note(reason: Reason, ending: Ending, tally: Tally, limits: Limits, is_finished: bool) -> Note:
    when = f"after {plural(tally.steps, 'step')}" if tally.steps else "before its first step"
    if is_finished:
        return Note(f"measured one rank for {plural(tally.steps, 'step')}")
    if reason == "fails":
        return Note(f"the script was stopped {when}, as the job cannot fit")
    if reason == "memory":
        return Note(f"the script was stopped {when}: this machine was nearly out of RAM", "measure where there is more")
    if reason == "time":
        longer = f"allow more time: --timeout {4 * limits.seconds:.0f}"
        return Note(f"the script was stopped {when}: it had run for {limits.seconds:g} s", longer)
    if ending.code == 0:
        return Note("the script ended without an optimizer step", "measure a command that trains with torch.optim")
    silent_exit = ending.code not in (None, 1) and f"exit code {ending.code}"  # its last line may be any output
    error = (tally.heard.get("error") or silent_exit or ending.failure or "").strip().splitlines()
    return Note(f"the script died {when}: {''.join(error[:1])[:300]}", "see its output above, then measure again")


def _stand_in_notes(tally: Tally) -> list[Note]:
    return (
        [Note("the CPU stood in for the GPU, so GPU memory was not measured")] if "moved_bytes" in tally.heard else []
    )
