"""Shared memory."""

from preflight import Context, Result, check
from preflight.records.capacity import shm_capacity

from .limits import more_shm
from .verdict import compare, is_tight, not_compared, others_to_end, with_fixes


@check("memory.shm")
def fits_in_shm(ctx: Context) -> Result:
    """Queued batches, shared caches and NCCL's buffers fit in /dev/shm."""
    estimate, room = ctx.estimates.shm, shm_capacity(ctx.job, ctx.machine)
    if not ctx.job.is_described:
        return Result.skip("no job was given")
    if estimate is None or estimate.high == 0:
        return Result.skip("the job keeps nothing in /dev/shm")
    if room is None:
        return not_compared(estimate, f"needs {estimate.need_text}; the size of /dev/shm is unknown")
    result = compare(estimate, room, "free in /dev/shm")
    if is_tight(estimate, room):
        from preflight.fixes.search import fixes_that_fit

        stale = others_to_end(ctx, estimate, room, ())
        return with_fixes(result, [more_shm(ctx, estimate), *stale, *fixes_that_fit(ctx, "shm")])
    return result
