"""What the checks say about a run of `preflight measure`."""

from collections.abc import Iterator
from dataclasses import replace

from preflight import Context, Fix, Result
from preflight.records.measurement import Death, Measurement
from preflight.records.units import plural, size_text


def script_findings(ctx: Context) -> Iterator[Result]:
    """Say whether the script ran. Its death fails the job only if none of our stand-ins can be to blame."""
    seen = ctx.job.spec.measurement
    if seen and seen.death and not seen.changes:
        yield _death(ctx, seen, seen.death)
    elif seen and seen.steps and not seen.changes:
        stages = {"evaluated": seen.evaluated, "saved": seen.saved}
        done = [f"ran {plural(seen.steps, 'step')}", *(stage for stage, happened in stages.items() if happened)]
        where = f", on a virtual {seen.card}" if seen.virtual else ""
        yield Result.ok(", ".join(done) + where)


def _death(ctx: Context, seen: Measurement, death: Death) -> Result:
    when = f"after {plural(seen.steps, 'step')}" if seen.steps else "before its first step"
    summary = f"the script died {when}: {death.error}"
    details = [line for line in (death.line and f"at {death.line}", death.cause) if line]
    if death.is_ours:
        details.append("this is a gap in preflight, and says nothing about the job")
        return Result.undecided(summary, "measure on a real GPU", details=details)
    fixes = [_fix(text) for text in death.fixes] or [Fix("see its output above, then measure again")]
    # A machine file or a container describes another environment than the one in which the script ran.
    runs_here = not ctx.machine.is_snapshot and ctx.job.spec.scheduler not in ("docker", "kubernetes")
    if death.is_certain and runs_here and seen.is_fresh:  # a missing package may have been installed since
        return Result.fail(summary, fixes, details=details)
    return Result.warn(summary, fixes, details=details)


def _fix(full_text: str) -> Fix:
    text, _, paste = full_text.partition(":\n")
    return Fix(text, paste=paste)


def with_gpu_run(result: Result, ctx: Context) -> Result:
    """Add to the finding of `memory.gpu` what a run showed: torch's peaks, and a smaller batch that was tried."""
    seen, estimate = ctx.job.spec.measurement, ctx.estimates.gpu
    if not (seen and estimate and estimate.allocated and seen.gpu_allocated):
        return result
    details = [
        f"torch's peaks: {size_text(estimate.allocated)} allocated, {size_text(estimate.reserved or 0)} reserved"
    ]
    unseen = [term.name for term in estimate.terms if term.kind == "overhead" and not term.measured and term.expected]
    details.append(f"added from runs on an H100 and other real cards: {', '.join(unseen)}")
    if seen.doubt:
        details.append(f"the real job may differ: {seen.doubt}")
    confirmed = [] if result.status == "pass" or ctx.is_trial else _confirmed_batch(ctx, seen)
    return replace(result, details=(*result.details, *details), fixes=(*confirmed, *result.fixes))


def _confirmed_batch(ctx: Context, seen: Measurement) -> list[Fix]:
    for batch in sorted({peak.batch_size or 0 for peak in seen.gpu_peaks}, reverse=True):
        if not 0 < batch < (ctx.job.train.batch_size or 0):
            continue
        change = {"train.batch_size": batch}
        trial = ctx.what_if(change)
        estimate, tightest = trial.estimates.gpu, trial.capacity("gpu")
        if estimate and tightest and tightest.status(estimate) == "pass":
            return [Fix(f"use batch size {batch}: a second run with it needed {estimate.need_text}", set=change)]
    return []
