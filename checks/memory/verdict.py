"""What the three memory checks share: wording an estimate against its room."""

from collections.abc import Iterable
from dataclasses import replace

from preflight import Context, Fix, Result
from preflight.records.capacity import Capacity
from preflight.records.estimate import Estimate
from preflight.records.host import Process
from preflight.records.result import Gauge
from preflight.records.units import size_text

MEASURE = Fix("measure a few steps of the real script", paste="preflight measure -- YOUR LAUNCH COMMAND")


def not_compared(estimate: Estimate, summary: str) -> Result:
    """The need is worth showing even where the room is unknown."""
    return replace(Result.skip(summary, details=_details(estimate)), gauge=Gauge(estimate.terms, None))


def compare(estimate: Estimate, room: Capacity, available: str = "available") -> Result:
    """The status, the summary and the arithmetic. The caller adds the fixes that make the job smaller."""
    status, there = room.status(estimate), f"{size_text(room.free)} {available}"
    details, fixes = _details(estimate), [Fix(gap.cure) for gap in estimate.gaps]
    summary = f"needs {estimate.need_text}; {there}"
    if status == "fail":
        fixes = []
        details += [f"even with {size_text(room.swap)} of swap it does not fit"] if room.swap else []
    elif status == "pass" and estimate.uncounted:
        summary += f" (without {' and '.join(estimate.uncounted)})"
    elif room.swap and room.free < estimate.expected <= room.free + room.swap:
        summary += "; fits only with swap"
        details.append(f"it would lean on {size_text(room.swap)} of swap, and run very slowly while it does")
    elif status == "warn" and estimate.expected <= room.free and not estimate.gaps:
        likely = f"needs {estimate.need_text}," if estimate.expected else "may need"
        summary = f"{likely} up to {size_text(estimate.sized_high)}; {there}"
    return Result(status, summary, tuple(details), tuple(dict.fromkeys(fixes)), gauge=Gauge(estimate.terms, room.free))


def _details(estimate: Estimate) -> list[str]:
    phase = f"peak during {estimate.phase}" if estimate.phase else "peak"
    if estimate.high is None:
        unsized = " and ".join(dict.fromkeys(gap.what for gap in estimate.gaps))
        kind = "a guess" if estimate.is_guess else "a lower bound"
        lines = [f"{phase}; this is {kind}, without {unsized}"]
    else:
        lines = [f"{phase}; between {size_text(estimate.low)} and {size_text(estimate.high)}"]
    return lines + ([f"not counted: {', '.join(estimate.uncounted)}"] if estimate.uncounted else [])


def is_tight(estimate: Estimate, room: Capacity) -> bool:
    return estimate.sized_high > room.free


def others_to_end(ctx: Context, estimate: Estimate, room: Capacity, processes: Iterable[Process] | None) -> list[Fix]:
    """Where the job would fit on an idle machine, name what holds the memory."""
    if not room.free < estimate.expected <= room.capacity:
        return []
    held = size_text(room.capacity - room.free)
    if ctx.machine.is_snapshot:
        return [Fix(f"check again on the machine itself: {held} was in use when the snapshot was taken")]
    missing, names = estimate.expected - room.free, []
    for process in sorted(processes or (), key=lambda process: -(process.memory or 0))[:3]:
        if missing > 0 and process.memory:
            names.append(f"{process.name or 'a process'} (pid {process.pid}, {size_text(process.memory)})")
            missing -= process.memory
    if names and missing <= 0:
        return [Fix(f"wait for {' and '.join(names)} to end")]
    return [Fix(f"free some of the {held} that is in use" + (f", starting with {names[0]}" if names else ""))]


def with_fixes(result: Result, fixes: Iterable[Fix], details: Iterable[str] = ()) -> Result:
    return replace(result, fixes=(*fixes, *result.fixes), details=(*result.details, *details))
