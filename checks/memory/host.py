"""Host RAM."""

from collections.abc import Iterator
from dataclasses import replace

import preflight
from preflight import Capacity, Context, Estimate, Fix, MiB, Result, check, size_text

from .comparison import (
    compare,
    is_tight,
    measure_it,
    not_compared,
    others_to_end,
    overflows,
    with_fixes,
    without_promises,
)
from .growth import with_growth
from .limits import enough_gib, more_ram


@check("memory.host")
def fits_in_ram(ctx: Context) -> Iterator[Result]:
    """The peak of all ranks, workers and shm fits under the tightest of RAM, cgroup, scheduler and VM."""
    estimate, capacity = ctx.estimates.host, ctx.capacity("host")
    if estimate is None:
        yield Result.skip("no job was given")
        return
    if capacity is None:
        yield not_compared(estimate, f"needs {estimate.need_text} of RAM per node; --ram SIZE judges it")
    else:
        yield with_growth(without_promises(_against(ctx, estimate, capacity), ctx), ctx, "host")
    if capacity is None or not is_tight(estimate, capacity):
        yield from _soft_limits(ctx, estimate)


def _against(ctx: Context, estimate: Estimate, capacity: Capacity) -> Result:
    result = compare(ctx, estimate, capacity, "under the limit" if capacity.limited else "available")
    result = _with_swap(with_fixes(result, [], _limit_details(ctx, capacity)), estimate, capacity)
    if result.is_undecided:
        return with_fixes(result, [measure_it(ctx)])
    if is_tight(estimate, capacity):
        smaller = others_to_end(ctx, estimate, capacity, ctx.machine.memory.processes)
        smaller += preflight.fixes_that_fit(ctx, "host")
        larger = more_ram(ctx, estimate, capacity.limited)
        fixes = larger + smaller if ctx.machine.wsl else smaller + larger
        return with_fixes(result, fixes or [measure_it(ctx)])
    if not _is_sized(ctx):
        spare = size_text((capacity.free - estimate.expected) // ctx.job.launch.nproc)
        describe = Fix("describe them with model.path or model.params, and dataset.path")
        return Result.undecided(
            f"model and dataset unknown; each rank has {spare} for them", [measure_it(ctx), describe]
        )
    return result


def _limit_details(ctx: Context, capacity: Capacity) -> list[str]:
    memory = ctx.machine.memory
    if not capacity.limited or memory.limit is None:
        return []
    line = f"the limit is {size_text(memory.limit)}"
    if memory.limit_source:
        line += f" ({memory.limit_source})"
    if memory.total:
        line += f", on a machine with {size_text(memory.total)}"
    return [line]


def _with_swap(result: Result, estimate: Estimate, capacity: Capacity) -> Result:
    swap = size_text(capacity.overflow)
    if result.status == "fail" and capacity.overflow:
        return with_fixes(result, [], [f"even with {swap} of swap it does not fit"])
    if overflows(estimate, capacity):
        detail = f"it would use some of the {swap} of swap, and run very slowly while it does"
        return with_fixes(replace(result, summary=f"{result.summary}; fits only with swap"), [], [detail])
    return result


def _is_sized(ctx: Context) -> bool:
    """Say whether anything is known of what the job holds."""
    keys = ctx.job.describing_keys
    # A dataset that is not here, and not cached either, leaves no gap but has told us nothing.
    if ctx.sizes.dataset is None and not (ctx.estimates.host and ctx.estimates.host.gaps):
        keys -= {"dataset.path"}
    return bool(keys) or ctx.measurement is not None


def _soft_limits(ctx: Context, estimate: Estimate) -> Iterator[Result]:
    """Limits that may not kill, so they only warn."""
    throttle, asked = ctx.machine.memory.throttle, _slurm_request(ctx)
    if throttle is not None and estimate.expected > throttle:
        summary = f"needs {estimate.need_text}; the cgroup throttles above {size_text(throttle)}"
        yield Result.warn(summary, f"raise memory.high (systemd's MemoryHigh) to {enough_gib(estimate)}G")
    if asked and estimate.sized_high > asked:
        result = compare(ctx, estimate, Capacity(asked, asked, asked), "granted by Slurm")
        more = Fix("ask Slurm for more", paste=f"#SBATCH --mem={enough_gib(estimate)}G")
        note = "no cgroup backs this limit, so it may not be enforced"
        yield replace(with_fixes(result, [more], [note]), status="warn")


def _slurm_request(ctx: Context) -> int | None:
    def number(name: str) -> int:
        text = (ctx.machine.env or {}).get(name, "").strip()
        return int(text) if text.isdecimal() and len(text) < 15 else 0

    by_share = (number(f"SLURM_MEM_PER_{unit}") * number(f"SLURM_{unit}S_ON_NODE") for unit in ("CPU", "GPU"))
    return (number("SLURM_MEM_PER_NODE") or max(by_share)) * MiB or None
