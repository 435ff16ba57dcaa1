"""Shared memory."""

from dataclasses import replace

import preflight
from preflight import Context, Result, check

from .comparison import compare, is_tight, measure_it, not_compared, others_to_end, with_fixes, without_promises
from .limits import more_shm


@check("memory.shm")
def fits_in_shm(ctx: Context) -> Result:
    """Queued batches, shared caches and NCCL's buffers fit in /dev/shm."""
    estimate, capacity = ctx.estimates.shm, ctx.capacity("shm")
    if not ctx.job.is_described:
        return Result.skip("no job was given")
    if estimate is None or estimate.high == 0:
        unstated = estimate.uncounted if estimate else ()
        return Result.skip(
            f"nothing is known to use /dev/shm (without {' and '.join(unstated)})"
            if unstated
            else "the job keeps nothing in /dev/shm"
        )
    if capacity is None:
        return not_compared(estimate, f"needs {estimate.need_text} of /dev/shm")
    result = compare(ctx, estimate, capacity, "free in /dev/shm")
    if is_tight(estimate, capacity):
        # Workers that the job is known to have are a risk in a small /dev/shm, whatever their samples weigh.
        is_undecided = estimate.expected <= capacity.free and ctx.job.origin("loader.num_workers") == "default"
        result = replace(result, is_undecided=is_undecided and estimate.widest_unknown is not None)
        stale = others_to_end(ctx, estimate, capacity, ())
        fixes = [more_shm(ctx, estimate), *stale, *preflight.fixes_that_fit(ctx, "shm")]
        return without_promises(with_fixes(result, fixes), ctx)
    return with_fixes(result, [measure_it(ctx)]) if result.is_undecided else result
