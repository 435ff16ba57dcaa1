"""What the checks say about a run of `preflight measure`."""

from collections.abc import Iterator
from dataclasses import replace

from preflight import Context, Death, Fix, Measurement, Result, plural, size_text


def script_findings(ctx: Context) -> Iterator[Result]:
    """Say whether the script ran. Its death fails the job only if none of our stand-ins can be to blame."""
    seen = ctx.job.spec.measurement
    if seen and seen.death and not seen.changes:
        yield _death(ctx, seen, seen.death)
    elif seen and seen.steps and not seen.changes:
        yield Result.ok(_what_ran(seen))


def _what_ran(seen: Measurement) -> str:
    text = f"ran {plural(seen.steps, 'step')}"
    if seen.virtual:
        text += " on a virtual GPU"
    if seen.evaluated:
        text += ", evaluated"
    if seen.saved:
        text += ", saved"
    return f"{text}; {seen.discarded}" if seen.discarded else text


def _death(ctx: Context, seen: Measurement, death: Death) -> Result:
    when = f"after {plural(seen.steps, 'step')}" if seen.steps else "before its first step"
    summary = f"the script died {when}: {death.error}"
    details = [line for line in (death.line and f"at {death.line}", death.cause, seen.discarded) if line]
    if death.is_ours:
        details.append("this is a gap in preflight, and says nothing about the job")
        return Result.undecided(summary, next(iter(death.fixes), "measure on a real GPU"), details=details)
    fixes = [_fix(text) for text in death.fixes] or [Fix("see its output above, then measure again")]
    if _is_certain(ctx, seen, death):
        return Result.fail(summary, fixes, details=details)
    return Result.warn(summary, fixes, details=details)


def _is_certain(ctx: Context, seen: Measurement, death: Death) -> bool:
    # A kept death may have been put right since, and a scheduler's variables and images were not the real ones.
    if not death.is_certain or not seen.is_fresh or ctx.job.spec.scheduler:
        return False
    has_another_python = ctx.machine.is_snapshot and bool(ctx.machine.python.path or ctx.machine.packages)
    return not (death.is_import and has_another_python)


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
            text = f"use batch size {batch} (a second run confirmed it: needs {estimate.need_text})"
            return [Fix(text, set=change, paste=seen.batch_flags.get(str(batch), ""))]
    return []
