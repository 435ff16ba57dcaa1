"""Naming the line that fills a memory as the run goes on, and the step at which it is full."""

from dataclasses import replace
from typing import Literal

from preflight import Context, Fix, Result, size_text

_KEEP_LESS = {
    "gpu": "keep less at {}: store `.item()` or a few numbers, and not whole tensors",
    "host": "keep less at {}: store `.item()` or `.detach()`, or bound what is kept",
}


def with_growth(result: Result, ctx: Context, memory: Literal["gpu", "host"]) -> Result:
    """Put a measured growth at the head of a finding, if the job would fit without it."""
    rehearsal = ctx.measurement.rehearsal if ctx.measurement else None
    estimate, capacity = getattr(ctx.estimates, memory), ctx.capacity(memory)
    if not (rehearsal and estimate and capacity) or estimate.expected <= capacity.free:
        return result
    for growth in rehearsal.growths:
        grown = sum(term.expected for term in estimate.terms if term.name == growth.name)
        room = capacity.free - (estimate.expected - grown)
        if growth.memory != memory or room <= 0:
            continue
        tick = "step" if growth.phase == "training" else "evaluated batch"
        full_at = growth.seen_ticks + room // (growth.per_tick * (ctx.job.launch.nproc if memory == "host" else 1))
        what = f"{growth.line} keeps" if growth.line else "it holds"
        summary = f"{what} {size_text(growth.per_tick)} more with each {tick}, so it is full by {tick} {full_at:,}"
        fix = Fix(_KEEP_LESS[memory].format(growth.line or f"each {tick}"))
        return replace(result, summary=f"{result.summary}: {summary}", fixes=(fix, *result.fixes))
    return result
