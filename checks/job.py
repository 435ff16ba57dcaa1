"""Was the job understood?"""

from collections.abc import Iterator

from preflight import Context, Fix, Result, check
from preflight.records.units import count_text, plural

# Our defaults for these move an estimate the most, so the user hears of them.
_TELLING_DEFAULTS = ("train.precision", "optimizer.name", "train.strategy", "model.load")


@check("job.config")
def job_is_understood(ctx: Context) -> Iterator[Result]:
    """The job was understood, and its paths exist."""
    job = ctx.job
    for source, reason in (ctx.machine.unread or {}).items():
        yield Result.undecided(f"could not read {source}: {reason}", "look for a stalled mount, then check again")
    if not job.is_described:
        yield Result.skip("no job was given")
        return
    notes = dict.fromkeys((*job.spec.notes, *ctx.sizes.notes))
    if ctx.runs_elsewhere:
        yield Result.undecided(
            "the job will run elsewhere, so this hardware is not judged",
            Fix(
                "judge a snapshot of the node that will run it",
                paste="preflight snapshot -o node.json    # there\npreflight --machine node.json ...  # here",
            ),
        )
    for note in notes:
        if note.is_undecided:
            yield Result.undecided(note.text, note.fix or None)
        elif note.fix:
            yield Result.warn(note.text, note.fix)
    remarks = [note.text for note in notes if not note.fix and not note.is_undecided]
    remarks += [f"not modelled, so the range is wider: {part.what}" for part in job.spec.unmodelled]
    yield Result.ok(_summary(ctx), details=[*remarks, *_assumptions(ctx)])


def _summary(ctx: Context) -> str:
    job, gpu = ctx.job, ctx.estimates.gpu
    parameters = job.model.params or (ctx.sizes.model and ctx.sizes.model.parameters) or (gpu and gpu.parameters)
    ranks = plural(job.world_size, "rank")
    parts = [
        f"assumed {ranks}" if job.origin("launch.nproc") == "default" and job.world_size == 1 else ranks,
        parameters and f"{count_text(parameters)} parameters",
        job.model.method != "full" and job.model.method,
        job.train.batch_size
        and f"batch {job.train.batch_size}" + (f" × {job.train.seq_len}" * bool(job.train.seq_len)),
        parameters and job.train.precision,
        job.spec.unmodelled and f"not modelled: {'; '.join(part.what for part in job.spec.unmodelled)}",
    ]
    return ", ".join(str(part) for part in parts if part)


def _assumptions(ctx: Context) -> list[str]:
    job = ctx.job
    lines = [
        f"read {key} = {setting.value} from {setting.source}"
        for key, setting in job.settings.items()
        if setting.origin == "guessed"
    ]
    if job.model.path or job.model.params or job.model.checkpoint:
        assumed = [f"{key} = {job.value(key)}" for key in _TELLING_DEFAULTS if job.origin(key) == "default"]
        lines += [f"assumed {', '.join(assumed)}"] if assumed else []
    return lines
