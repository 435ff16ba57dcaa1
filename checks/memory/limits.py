"""The line that raises a limit, in the words of the machine's runtime."""

from math import ceil

from preflight import Context, Estimate, Fix, GiB, limit_lines, size_text

HEADROOM = 1.05
LEAST_SHM = GiB  # NVIDIA's advice for NCCL, and it costs nothing until it is used


def enough_gib(estimate: Estimate) -> int:
    """Return a limit, in whole GiB, that holds the job."""
    return ceil(max(estimate.sized_high, estimate.expected * HEADROOM) / GiB)


def more_ram(ctx: Context, estimate: Estimate, limited: bool) -> list[Fix]:
    """Say how to get more RAM: a higher limit, a larger VM or another machine."""
    machine, size = ctx.machine, enough_gib(estimate)
    memory, at_least = machine.memory, "at least " if estimate.gaps else ""
    if limited and (memory.total is None or estimate.expected < memory.total):
        in_use = (memory.limit or 0) - (memory.limit_available or memory.limit or 0)
        size += in_use // GiB
        text = f"raise the memory limit to {at_least}{size} GiB"
        if memory.limit_source == "resources.memory":
            spelt = "resources.memory" in ctx.job.spellings or not ctx.job.scheduler
            paste = "" if spelt else limit_lines("host", machine.runtime, size)
            return [Fix(text, set={"resources.memory": size * GiB}, paste=paste)]
        return [Fix(text, paste=limit_lines("host", machine.runtime, size))]
    if machine.wsl:
        from ..wsl import more_memory

        if fix := more_memory(machine, estimate.sized_high) or more_memory(machine, estimate.expected):
            return [fix]
    if memory.total is not None and estimate.sized_high <= memory.total:
        return []
    return [Fix(f"use a machine with {at_least}{size_text(size * GiB)} of RAM")]


def more_shm(ctx: Context, estimate: Estimate) -> Fix:
    """Say how to get a /dev/shm that holds the job."""
    size = max(enough_gib(estimate), LEAST_SHM // GiB)
    text = f"raise /dev/shm to {size} GiB"
    runtime = {"wsl": "host", "slurm": "host"}.get(ctx.machine.runtime or "", ctx.machine.runtime)
    if ctx.job.resources.shm is not None and ctx.job.resources.shm == ctx.machine.shm.size:
        spelt = "resources.shm" in ctx.job.spellings or not ctx.job.scheduler
        return Fix(text, set={"resources.shm": size * GiB}, paste="" if spelt else limit_lines("shm", runtime, size))
    return Fix(text, paste=limit_lines("shm", runtime, size))
