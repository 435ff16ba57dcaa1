"""What the checks say about a run of `preflight measure`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, log2

from preflight import Context, Death, Estimate, Fix, Measurement, Result, plural, size_text

ROOM_SHARE = 0.9  # of a card, that a fix aims to fill


def script_findings(ctx: Context) -> Iterator[Result]:
    """Say whether the script ran. Its death fails the job only if none of our stand-ins can be to blame."""
    run = ctx.measurement
    if not run or run.changes.to_the_job:
        return
    if run.outcome.death:
        yield _death(ctx, run, run.outcome.death)
    elif run.outcome.steps:
        yield Result.ok(_what_ran(run) + _stand_ins(run))


def _what_ran(run: Measurement) -> str:
    rehearsal, steps = run.rehearsal, run.outcome.steps
    text = f"ran {plural(steps, 'step')}"
    if rehearsal and run.is_whole:
        if not rehearsal.steps:
            text = f"rehearsed a run with no known end in {plural(steps, 'step')}"
        elif steps == rehearsal.steps:
            text = f"rehearsed {plural(steps, 'step')}"
        else:
            text = f"rehearsed {plural(rehearsal.steps, 'step')} in {steps:,}"
    if run.gpu.virtual:
        text += " on a virtual GPU"
    reached = (
        rehearsal.reached if rehearsal else ["evaluation"] * run.outcome.evaluated + ["saving"] * run.outcome.saved
    )
    if reached:
        text += f", with {_listed(reached)}"
    missed = f"did not reach {_listed(rehearsal.missed)}" if rehearsal and rehearsal.missed else None
    return "; ".join(filter(None, [text, _scanned(run), missed, run.outcome.discarded, run.outcome.held_back]))


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _scanned(run: Measurement) -> str | None:
    scans = run.rehearsal.scans if run.rehearsal else ()
    if all(scan.is_whole for scan in scans):
        return "scanned all of the data" if scans else None
    scanned = sum(scan.scanned for scan in scans)
    alike = "" if any(scan.sizes_vary for scan in scans) or not scanned else ", all of one size"
    if not all(scan.samples for scan in scans):
        return f"scanned {plural(scanned, 'sample')}{alike}"
    return f"scanned {scanned:,} of {plural(sum(scan.samples or 0 for scan in scans), 'sample')}{alike}"


def unseen_parts(ctx: Context) -> Iterator[Result]:
    """Say what a run did not reach, if a death could hide there."""
    run = ctx.measurement
    if not (run and run.rehearsal and run.rehearsal.may_hide_death) or run.outcome.death or run.outcome.stopped_early:
        return
    if not run.rehearsal.was_tried:
        cure = Fix("rehearse all of it: measure with --cycle")
    elif run.outcome.timed_out:
        cure = Fix("measure with a longer --timeout")
    else:
        cure = Fix("watch the real job until it has come that far")
    yield Result.undecided(f"the measurement did not see {_listed(run.rehearsal.missed)}", cure)


def _stand_ins(run: Measurement) -> str:
    return f"; stood in for {', '.join(run.outcome.stood_in_for)}" if run.outcome.stood_in_for else ""


def _death(ctx: Context, run: Measurement, death: Death) -> Result:
    steps = death.step or run.outcome.steps
    when = f"after {plural(steps, 'step')}" if steps else "before its first step"
    summary = f"the script died {'on resuming from its own checkpoint' if death.on_restart else when}: {death.error}"
    details = [line for line in (death.line and f"at {death.line}", death.cause, run.outcome.discarded) if line]
    if run.outcome.held_back and "held back" not in (death.cause or ""):
        details.append(run.outcome.held_back)
    if death.is_ours:
        details.append("this is a gap in preflight, and says nothing about the job")
        return Result.undecided(summary, next(iter(death.fixes), "measure on a real GPU"), details=details)
    fixes = [_fix(text) for text in death.fixes]
    if not run.is_fresh:
        fixes.append(Fix("if that has been put right, measure it again", paste=ctx.measure_command))
    elif not fixes:
        fixes.append(Fix("see its output above, then measure again"))
    if _is_certain(ctx, run, death):
        return Result.fail(summary, fixes, details=details)
    return Result.warn(summary, fixes, details=details)


def _is_certain(ctx: Context, run: Measurement, death: Death) -> bool:
    # A kept death may have been put right since, and a scheduler's variables and images were not the real ones.
    if not death.is_certain or not run.is_fresh or ctx.job.scheduler:
        return False
    has_another_python = ctx.machine.is_snapshot and bool(ctx.machine.python.path or ctx.machine.packages)
    return not (death.is_import and has_another_python)


def _fix(full_text: str) -> Fix:
    text, _, paste = full_text.partition(":\n")
    return Fix(text, paste=paste)


def with_gpu_run(result: Result, ctx: Context) -> Result:
    """Add to the finding of `memory.gpu` what a run showed: torch's peaks, and a smaller batch that was tried."""
    run, estimate = ctx.measurement, ctx.estimates.gpu
    if not (run and run.gpu.allocated and estimate and any(term.measured for term in estimate.terms)):
        return result
    details = [f"torch's peaks: {size_text(run.gpu.allocated)} allocated, {size_text(run.gpu.reserved)} reserved"]
    unseen = [term.name for term in estimate.terms if term.kind == "overhead" and not term.measured and term.expected]
    details.append(f"added from runs on an H100 and other real cards: {', '.join(unseen)}")
    if run.gpu.doubt:
        details.append(f"the real job may differ: {run.gpu.doubt}")
    confirmed = []
    if result.status != "pass" and not ctx.is_trial:
        confirmed = _confirmed_batch(ctx, run) or _smaller_evaluation(ctx, run, estimate)
    return replace(result, details=(*result.details, *details), fixes=(*confirmed, *result.fixes))


def _smaller_evaluation(ctx: Context, run: Measurement, estimate: Estimate) -> list[Fix]:
    """The training batch may have nothing to do with a peak in evaluation."""
    peak, capacity = max(run.gpu.peaks, key=lambda one: one.allocated, default=None), ctx.capacity("gpu")
    if not (peak and capacity and peak.phase == "evaluation"):
        return []
    room = ROOM_SHARE * capacity.free - (estimate.expected - peak.activations)
    if not 0 < room < peak.activations:
        return []
    return [Fix(f"make the evaluation's batches {2 ** ceil(log2(peak.activations / room))} times smaller")]


def _confirmed_batch(ctx: Context, run: Measurement) -> list[Fix]:
    for batch in sorted({peak.batch_size or 0 for peak in run.gpu.peaks}, reverse=True):
        if not 0 < batch < (ctx.job.train.batch_size or 0):
            continue
        change = {"train.batch_size": batch}
        trial = ctx.what_if(change)
        estimate, tightest = trial.estimates.gpu, trial.capacity("gpu")
        if estimate and tightest and tightest.status(estimate) == "pass":
            text = f"use batch size {batch} (a second run confirmed it: needs {estimate.need_text})"
            return [Fix(text, set=change, paste=run.gpu.batch_flags.get(str(batch), ""))]
    return []
