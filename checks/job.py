"""Was the job understood?"""

from collections.abc import Iterator

from preflight import Context, Fix, Result, check, count_text, plural

from .measured import unseen_parts
from .words import listed


@check("job.config")
def job_is_understood(ctx: Context) -> Iterator[Result]:
    """The job was understood, and its paths exist."""
    job = ctx.job
    for source, reason in (ctx.machine.unread or {}).items():
        yield Result.undecided(f"could not read {source}: {reason}", "look for a stalled mount, then check again")
    if not job.is_described:
        yield Result.skip("no job was given")
        return
    run = ctx.measurement
    of_files = list(ctx.sizes.notes)
    if run and run.is_complete:  # the script found its files, so a path that we only guessed was not one of them
        guessed = {key for key in job.settings if job.origin(key) == "guessed"}
        of_files = [note for note in of_files if not (note.is_undecided and (run.is_fresh or note.key in guessed))]
    notes = dict.fromkeys((*job.notes, *of_files))
    if ctx.runs_elsewhere and not ctx.machine.is_imagined:
        yield Result.undecided(
            "the job will run elsewhere, so this hardware is not judged",
            Fix(
                "name its cards with --gpu, or judge a snapshot of the node that will run it",
                paste="preflight snapshot -o node.json    # there\npreflight --machine node.json ...  # here",
            ),
        )
    for note in notes:
        if note.is_undecided:
            yield Result.undecided(note.text, note.fix or None)
        elif note.fix:
            yield Result.warn(note.text, note.fix)
    yield from unseen_parts(ctx)
    if run and run.changes.to_the_job:
        summary = f"the measurement is only a guess: {listed(run.changes.to_the_job)} changed"
        yield Result.undecided(summary, Fix("measure it again", paste=ctx.measure_command))
    remarks = [note.text for note in notes if not note.fix and not note.is_undecided]
    remarks += [f"not modelled, so the range is wider: {what}" for what in _unmodelled(ctx)]
    yield Result.ok(_summary(ctx), details=[*remarks, *_assumptions(ctx)])


def _summary(ctx: Context) -> str:
    job = ctx.job
    ranks = plural(job.world_size, "rank")
    parts = [f"assumed {ranks}" if job.origin("launch.nproc") == "default" and job.world_size == 1 else ranks]
    parameters = _parameters(ctx)
    if parameters:
        parts.append(f"{count_text(parameters)} parameters")
    if job.train.objective != "supervised":
        parts.append(job.train.objective)
    if job.model.method != "full":
        parts.append(job.model.method)
    if job.train.batch_size and job.train.seq_len:
        parts.append(f"batch {job.train.batch_size} × {job.train.seq_len}")
    elif job.train.batch_size:
        parts.append(f"batch {job.train.batch_size}")
    if parameters:
        parts.append(job.train.precision)
    if unmodelled := _unmodelled(ctx):
        parts.append(f"not modelled: {'; '.join(unmodelled)}")
    if ctx.measurement and (surroundings := ctx.measurement.changes.surroundings):
        parts.append(f"the range is wider for {listed(surroundings)}")
    return ", ".join(parts)


def _was_run(ctx: Context) -> bool:
    return bool(ctx.measurement and ctx.measurement.is_complete)


def _unmodelled(ctx: Context) -> list[str]:
    return [] if _was_run(ctx) else [part.what for part in ctx.job.unmodelled]


def _parameters(ctx: Context) -> int | None:
    if _was_run(ctx):  # files may have named only one of the models that `memory.gpu` now lists
        return None
    if ctx.estimates.gpu and ctx.estimates.gpu.parameters:
        return ctx.estimates.gpu.parameters
    return ctx.job.model.params or (ctx.sizes.model.parameters if ctx.sizes.model else None)


def _assumptions(ctx: Context) -> list[str]:
    job = ctx.job
    lines = [
        f"guessed {key} = {setting.value} from {setting.source}"
        for key, setting in job.settings.items()
        if setting.origin == "guessed" and key != "launch.env"
    ]
    if _parameters(ctx) and job.telling_defaults:
        lines.append("assumed " + ", ".join(f"{key} = {job.value(key)}" for key in job.telling_defaults))
    return lines
