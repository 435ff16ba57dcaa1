"""What the checks say about a run of `preflight measure`."""

from collections.abc import Iterator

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
    if death.is_certain and not (ctx.machine.is_snapshot or ctx.job.spec.scheduler in ("docker", "kubernetes")):
        return Result.fail(summary, fixes, details=details)
    return Result.warn(summary, fixes, details=details)


def _fix(full_text: str) -> Fix:
    text, _, paste = full_text.partition(":\n")
    return Fix(text, paste=paste)


def gpu_details(ctx: Context) -> list[str]:
    """Return the lines that go under a measured GPU estimate."""
    seen, estimate = ctx.job.spec.measurement, ctx.estimates.gpu
    if not (seen and estimate and estimate.allocated and seen.gpu_allocated):
        return []
    lines = [f"torch's peaks: {size_text(estimate.allocated)} allocated, {size_text(estimate.reserved or 0)} reserved"]
    unseen = [term.name for term in estimate.terms if term.kind == "overhead" and not term.measured and term.expected]
    lines.append(f"not measured, but taken from runs on a real H100 and others: {', '.join(unseen)}")
    for batch in dict.fromkeys(peak.batch_size for peak in seen.gpu_peaks):
        if batch and batch != seen.gpu_peaks[0].batch_size:
            allocated = max(peak.allocated for peak in seen.gpu_peaks if peak.batch_size == batch)
            lines.append(f"another run, with a batch of {batch}, allocated {size_text(allocated)}")
    if seen.doubt:
        lines.append(f"the real job may differ: {seen.doubt}")
    return lines
