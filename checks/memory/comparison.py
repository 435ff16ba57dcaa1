"""What the three memory checks share: wording an estimate against a capacity."""

from collections.abc import Iterable
from dataclasses import replace

from preflight import Capacity, Context, Estimate, Fix, Gauge, Process, Result, size_text

# A need that is expected to stay below this share of the capacity is no risk, however wide one unknown leaves it.
UNLIKELY = 0.9


def measure_it(ctx: Context) -> Fix:
    """Return the fix that settles what files cannot tell."""
    run = ctx.measurement
    if run and run.is_fresh and not run.outcome.finished:
        return Fix("put right what stopped the script, then measure again")
    if run and run.is_fresh:  # the same command would only show the same
        return Fix("leave it more room, or watch the real job's first steps on the machine itself")
    return Fix("rehearse the real script; it needs no GPU", paste=ctx.measure_command)


def not_compared(estimate: Estimate, summary: str) -> Result:
    """Skip the comparison, but show the need: it is worth knowing even where the capacity is not."""
    return replace(Result.skip(summary, details=_details(estimate)), gauge=Gauge(estimate.terms, None))


def compare(ctx: Context, estimate: Estimate, capacity: Capacity, available: str = "available") -> Result:
    """Give the status, the summary and the arithmetic. The caller adds the fixes that make the job smaller."""
    status, there = capacity.status(estimate), f"{size_text(capacity.free)} {available}"
    gauge = Gauge(estimate.terms, capacity.free)
    result = Result(status, f"needs {estimate.need_text}; {there}", tuple(_details(estimate)), gauge=gauge)
    if status == "fail" and estimate.gaps:
        return replace(result, summary=f"needs at least {size_text(estimate.low)}; {there}")
    if status == "fail":
        return result
    if status == "pass":
        without = f" (without {' and '.join(estimate.uncounted)})" if estimate.uncounted else ""
        return replace(result, summary=result.summary + without)
    unknowns = estimate.gaps or ([estimate.widest_unknown] if estimate.widest_unknown else [])
    result = with_fixes(result, dict.fromkeys(Fix(one.cure) if one.cure else measure_it(ctx) for one in unknowns))
    if estimate.expected > capacity.free:
        return result
    if estimate.gaps:
        unsized = _unsized(estimate)
        summary = f"could not size {unsized}; the rest needs {size_text(estimate.expected)} of {there}"
        return replace(result, summary=summary, is_undecided=not is_tight(estimate, capacity))
    likely = f"needs {estimate.need_text}," if estimate.expected else "may need"
    is_undecided = bool(unknowns) and 0 < estimate.expected < capacity.free * UNLIKELY
    return replace(
        result, summary=f"{likely} up to {size_text(estimate.sized_high)}; {there}", is_undecided=is_undecided
    )


def _unsized(estimate: Estimate) -> str:
    return " and ".join(dict.fromkeys(gap.what for gap in estimate.gaps))


def _details(estimate: Estimate) -> list[str]:
    phase = f"peak during {estimate.phase}" if estimate.phase else "peak"
    if estimate.high is not None and not estimate.low:
        lines = [f"{phase}; up to {size_text(estimate.high)}"]
    elif estimate.high is not None:
        lines = [f"{phase}; between {size_text(estimate.low)} and {size_text(estimate.high)}"]
    elif estimate.is_guess:
        lines = [f"{phase}; this is a guess, without {_unsized(estimate)}"]
    else:
        lines = [f"{phase}, without {_unsized(estimate)}"]
    if estimate.widest_unknown and not estimate.gaps:
        lines.append(f"the range is wide because of {estimate.widest_unknown.what}")
    if estimate.uncounted:
        lines.append(f"not counted: {', '.join(estimate.uncounted)}")
    return lines


def is_tight(estimate: Estimate, capacity: Capacity) -> bool:
    """Say whether what could be sized may not fit."""
    return estimate.sized_high > capacity.free


def overflows(estimate: Estimate, capacity: Capacity) -> bool:
    """Say whether the expected peak fits only with the help of a slower memory."""
    return bool(capacity.overflow) and capacity.free < estimate.expected <= capacity.free + capacity.overflow


def others_to_end(
    ctx: Context, estimate: Estimate, capacity: Capacity, processes: Iterable[Process] | None
) -> list[Fix]:
    """Name what holds the memory, where the job would fit on an idle machine."""
    if not capacity.free < estimate.expected <= capacity.idle or ctx.machine.is_imagined:
        return []
    held = size_text(capacity.idle - capacity.free)
    if ctx.machine.is_snapshot:
        return [Fix(f"check again on the machine itself: {held} was in use when the snapshot was taken")]
    missing, names = estimate.expected - capacity.free, []
    for process in sorted(processes or (), key=lambda process: -(process.memory or 0))[:3]:
        if missing > 0 and process.memory:
            names.append(f"{process.name or 'a process'} (pid {process.pid}, {size_text(process.memory)})")
            missing -= process.memory
    if not names:
        return [Fix(f"free some of the {held} that is in use")]
    if missing > 0:
        return [Fix(f"free some of the {held} that is in use, starting with {names[0]}")]
    return [Fix(f"wait for {' and '.join(names)} to end")]


def without_promises(result: Result, ctx: Context) -> Result:
    """Where the script was stopped while it grew, a change that fits what was seen of it may not fit the rest."""
    if result.status != "fail" or not (ctx.measurement and ctx.measurement.outcome.stopped_early):
        return result
    whole_run = ctx.measure_command.replace("measure", "measure --ignore memory", 1)
    fixes = [Fix("measure the script to its end, to learn what really fits", paste=whole_run)]
    fixes += [Fix(f"{fix.text}; this may not be enough") if fix.set else fix for fix in result.fixes]
    return replace(result, fixes=tuple(fixes))


def with_fixes(result: Result, fixes: Iterable[Fix], details: Iterable[str] = ()) -> Result:
    """Put these fixes before the result's own, and these details after its own."""
    first = tuple(fixes)
    others = (fix for fix in result.fixes if fix not in first)
    return replace(result, fixes=(*first, *others), details=(*result.details, *details))
