"""Does the run end before its scheduler ends it, and does its loader keep the GPUs busy?"""

from math import ceil

from preflight import Context, Duration, Fix, Rehearsal, Result, Timing, check, duration_text, plural, time_to_ask

MOST_IDLE_SECONDS = 3600
MOST_WORKERS = 32  # more than this are no cure: the samples have to be prepared beforehand

_BASES = {
    "formulas": "from the model's dimensions",
    "recorded": "from a step on the virtual GPU",
    "timed": "from a step that was timed",
}
_LENGTH_KEYS = ("resources.time", "train.steps", "launch.nproc", "launch.nnodes")
_FORMULA_KEYS = (
    *("model.path", "model.method", "train.objective", "train.precision"),
    *("train.batch_size", "train.grad_accum", "train.activation_checkpointing"),
)


@check("job.time")
def ends_in_time(ctx: Context) -> Result | list[Result]:
    """The run ends, or saves and resumes, within its time limit; and no slow loader wastes over an hour of the GPUs."""
    timing = ctx.time
    if timing is None:
        return Result.skip("the work of a step, or the card's speed, is not known")
    against_limit = _against_limit(ctx, timing)
    if slow := _slow_loader(ctx, timing):
        return [slow, against_limit]
    return against_limit


def _against_limit(ctx: Context, timing: Timing) -> Result:
    limit, total, details = ctx.job.resources.time, timing.total, _details(ctx, timing)
    if total is None:
        summary = f"a step takes about {duration_text(timing.step.expected)}"
        if not limit:
            return Result.ok(f"{summary} ({_range_text(timing.step)})", details=details)
        reached = plural(int(limit / timing.step.expected), "step")
        cure = "set train.steps to have the limit checked"
        return Result.skip(f"{summary}, so {duration_text(limit)} is {reached}", details=[*details, cure])
    summary = f"takes about {duration_text(total.expected)} ({_range_text(total)})"
    if not limit:
        return Result.ok(summary, details=details)
    summary += f", and has {duration_text(limit)}"
    if _is_outdated(ctx, timing):
        return Result.skip(f"{summary}, but that was measured before the job was edited", details=details)
    if total.high <= limit:
        return Result.ok(summary, details=details)
    if _resumes_in_time(ctx, total, limit):
        runs = plural(ceil(total.expected / limit), "submission")
        return Result.ok(f"{summary}; it saves and resumes, so expect {runs}", details=details)
    if timing.doubts and timing.basis == "formulas" and total.low <= limit:
        return Result.skip(summary, details=details)
    return _too_long(ctx, timing, total, limit, summary)


def _is_outdated(ctx: Context, timing: Timing) -> bool:
    """Say whether the step or the number of steps comes from a measurement of the job before an edit."""
    if not (ctx.measurement and ctx.measurement.changes.edits):
        return False
    return timing.basis != "formulas" or ctx.job.settings["train.steps"].source == ctx.measurement.source


def _rehearsal(ctx: Context) -> Rehearsal:
    """Return what was seen of saving and resuming. An edit may have changed both."""
    run = ctx.measurement
    return run.rehearsal if run and run.rehearsal and not run.changes.edits else Rehearsal()


def _steps_to_first_save(ctx: Context) -> float | None:
    """None where it is not known when the job saves."""
    train, rehearsal = ctx.job.train, _rehearsal(ctx)
    if train.save_every:
        return train.save_every
    if rehearsal.saves is not None and not rehearsal.missed and train.steps:
        return train.steps // max(rehearsal.saves, 1)
    if train.saves_per_epoch and train.epochs and train.steps:
        return train.steps / (train.saves_per_epoch * train.epochs)
    return None


def _resumes_in_time(ctx: Context, total: Duration, limit: float) -> bool:
    steps = _steps_to_first_save(ctx)
    return bool(_rehearsal(ctx).resumes and steps and total.high * steps / (ctx.job.train.steps or 1) <= limit)


def _too_long(ctx: Context, timing: Timing, total: Duration, limit: float, summary: str) -> Result:
    asked = time_to_ask(total.high)
    fixes = [Fix(f"ask for {duration_text(asked)}", set={"resources.time": asked})]
    steps, details = _steps_to_first_save(ctx), _details(ctx, timing)
    if steps is None:
        return Result.warn(summary, [*fixes, Fix("see that it saves in time, and resumes")], details=details)
    if steps * timing.step.high <= limit:
        seen = "started again, it did not resume" if _rehearsal(ctx).resumes is False else "it was not seen to resume"
        return Result.warn(f"{summary}; it saves in time, but {seen}", fixes, details=details)
    if every := int(limit / timing.step.high / 2):
        fixes.append(Fix(f"save every {plural(every, 'step')}, and resume from there"))
    seen_running = ctx.measurement and ctx.measurement.time
    if seen_running and seen_running.handles_signals:  # it may save when it is told of its end
        return Result.warn(f"{summary}; it must save when it is signalled", fixes, details=details)
    if total.least <= limit or steps * timing.step.least <= limit:
        return Result.warn(f"{summary}; it may be ended before it saves", fixes, details=details)
    details.append(f"even at the card's peak rate it takes {duration_text(total.least)}")
    rests_on = [*_LENGTH_KEYS, *(_FORMULA_KEYS if timing.basis == "formulas" else ())]
    if ctx.job.train.save_every:
        rests_on.append("train.save_every")
    return Result.fail(f"{summary}; it is ended before it saves", fixes, details=details, rests_on=rests_on)


def _slow_loader(ctx: Context, timing: Timing) -> Result | None:
    job = ctx.job
    idle = timing.idle * (timing.steps or 0)
    if idle <= MOST_IDLE_SECONDS or not timing.workers or not timing.total:
        return None
    workers = min(timing.workers, MOST_WORKERS)
    text = f"give each rank {plural(workers, 'worker')}, and each node {job.launch.nproc * (workers + 1)} CPUs"
    if ctx.machine.cpus:
        text += f" (it has {ctx.machine.cpus:g})"
    fixes = [Fix(text, set={"loader.num_workers": workers} if workers > job.loader.num_workers else None)]
    if timing.workers > MOST_WORKERS:
        fixes.append(Fix("decode, resize or tokenize the samples once, before the run"))
    summary = f"takes about {duration_text(timing.total.expected)}; the loader wastes {duration_text(idle)} or more"
    return Result.warn(summary, fixes, subject="loader")


def _details(ctx: Context, timing: Timing) -> list[str]:
    step, steps = timing.step, timing.steps
    counted = f"{plural(steps, 'step')} of" if steps else "a step of"
    busy = ", ".join(f"{name} {duration_text(seconds)}" for name, seconds in timing.parts)
    details = [
        f"{counted} {duration_text(step.expected)} ({_range_text(step)}) on {timing.card}, {_BASES[timing.basis]}",
        f"{timing.bound} bounds a step: {busy}",
    ]
    if timing.workers:
        cpus = plural(ctx.job.launch.nproc * (timing.workers + 1), "CPU")
        details.append(f"to keep the GPUs busy: {plural(timing.workers, 'worker')} a rank, and {cpus} a node")
    return [*details, *timing.doubts]


def _range_text(duration: Duration) -> str:
    return f"{duration_text(duration.low)} to {duration_text(duration.high)}"
