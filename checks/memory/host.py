"""Host RAM."""

from collections.abc import Iterator
from dataclasses import replace

from preflight import Context, Fix, Result, check
from preflight.records.capacity import Capacity, host_capacity
from preflight.records.estimate import Estimate
from preflight.records.units import MiB, size_text

from .limits import enough_gib, more_ram
from .verdict import MEASURE, compare, is_tight, not_compared, others_to_end, with_fixes

_DESCRIBING_KEYS = (
    *("model.path", "model.params", "model.checkpoint", "model.factory"),
    *("dataset.path", "dataset.samples", "dataset.sample_bytes"),
)


@check("memory.host")
def fits_in_ram(ctx: Context) -> Iterator[Result]:
    """The peak of all ranks, workers and shm fits under the tightest of RAM, cgroup, scheduler and VM."""
    estimate, room = ctx.estimates.host, host_capacity(ctx.job, ctx.machine)
    if estimate is None:
        yield Result.skip("no job was given")
        return
    if room is None:
        yield not_compared(estimate, f"needs {estimate.need_text} per node; its RAM is unknown")
    else:
        yield _against_room(ctx, estimate, room)
    if room is None or not is_tight(estimate, room):
        yield from _soft_limits(ctx, estimate)


def _against_room(ctx: Context, estimate: Estimate, room: Capacity) -> Result:
    memory = ctx.machine.memory
    result = compare(estimate, room, "under the limit" if room.limited else "available")
    if room.limited and memory.limit is not None:
        source = f" ({memory.limit_source})" if memory.limit_source else ""
        ram = f", on a machine with {size_text(memory.total)}" if memory.total else ""
        result = with_fixes(result, [], [f"the limit is {size_text(memory.limit)}{source}{ram}"])
    if is_tight(estimate, room):
        from preflight.fixes.search import fixes_that_fit

        fixes = others_to_end(ctx, estimate, room, memory.processes) + fixes_that_fit(ctx, "host")
        limit = more_ram(ctx, estimate, room.limited)
        fixes = limit + fixes if ctx.machine.wsl else fixes + limit
        return with_fixes(result, fixes or [MEASURE])
    if not _is_sized(ctx):
        spare = size_text((room.free - estimate.expected) // ctx.job.launch.nproc)
        describe = Fix("describe them with model.path or model.params, and dataset.path")
        return Result.warn(f"model and dataset unknown; each rank has {spare} for them", [MEASURE, describe])
    return result


def _is_sized(ctx: Context) -> bool:
    # A dataset that is not here, and not cached either, leaves no gap but has told us nothing.
    has_dataset = ctx.sizes.dataset is not None or bool(ctx.estimates.host and ctx.estimates.host.gaps)
    keys = (key for key in _DESCRIBING_KEYS if key != "dataset.path" or has_dataset)
    return ctx.job.spec.measurement is not None or any(ctx.job.value(key) is not None for key in keys)


def _soft_limits(ctx: Context, estimate: Estimate) -> Iterator[Result]:
    """Limits that may not kill, so they only warn."""
    throttle, asked = ctx.machine.memory.throttle, _slurm_request(ctx)
    if throttle is not None and estimate.expected > throttle:
        summary = f"needs {estimate.need_text}; the cgroup throttles above {size_text(throttle)}"
        yield Result.warn(summary, f"raise memory.high (systemd's MemoryHigh) to {enough_gib(estimate)}G")
    if asked and estimate.sized_high > asked:
        result = compare(estimate, Capacity(asked, asked, asked), "granted by Slurm")
        more = Fix("ask Slurm for more", paste=f"#SBATCH --mem={enough_gib(estimate)}G")
        note = "no cgroup backs this limit, so it may not be enforced"
        yield replace(with_fixes(result, [more], [note]), status="warn")


def _slurm_request(ctx: Context) -> int | None:
    def number(name: str) -> int:
        text = (ctx.machine.env or {}).get(name, "").strip()
        return int(text) if text.isdecimal() and len(text) < 15 else 0

    by_share = (number(f"SLURM_MEM_PER_{unit}") * number(f"SLURM_{unit}S_ON_NODE") for unit in ("CPU", "GPU"))
    return (number("SLURM_MEM_PER_NODE") or max(by_share)) * MiB or None
