"""GPU memory."""

from dataclasses import replace

from preflight import Context, Fix, Result, check
from preflight.records.capacity import Capacity, gpu_capacity, gpus_in_use, may_get_other_gpus
from preflight.records.estimate import Estimate
from preflight.records.units import MiB

from .verdict import MEASURE, compare, is_tight, not_compared, others_to_end, with_fixes

# What CUDA sees of common cards, from public logs. On a real machine the size is read from the device.
CARDS = {
    "a T4 (16 GB)": 14930 * MiB,
    "an L4 or A10 (24 GB)": 22516 * MiB,
    "an RTX 3090 or 4090 (24 GB)": 24074 * MiB,
    "an RTX 5090 (32 GB)": 32109 * MiB,
    "an A100 (40 GB)": 40326 * MiB,
    "an L40S (48 GB)": 45460 * MiB,
    "an A100 or H100 (80 GB)": 81079 * MiB,
    "an H200 (141 GB)": 143155 * MiB,
}
CROWDED = 0.7  # of the room: beyond it, a need with unknown activations counts as tight

NUMBER_AS_LISTED = Fix(
    "CUDA may give the job a larger card of this machine; number them as nvidia-smi does, and choose",
    paste="export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=...",
)
SAME_STATE = (
    "Adam and AdamW hold the same state, so swapping them saves nothing; a fused or 8-bit optimizer and sharding do"
)


@check("memory.gpu")
def fits_on_the_gpu(ctx: Context) -> Result:
    """Each rank's peak fits in the free memory of its GPU."""
    job, estimate = ctx.job, ctx.estimates.gpu
    if not job.is_described:
        return Result.skip("no job was given")
    if job.launch.device == "cpu":
        return Result.skip("the job runs on the CPU")
    if estimate is None:
        if job.uses_cuda and (job.model.path or job.model.checkpoint or job.model.factory):
            cure = (
                "trace it with --trace, or set model.params"
                if job.model.factory
                else "set model.params, or point model.path at its folder"
            )
            return Result.warn("the model could not be sized", cure)
        return Result.skip("no model is described; set model.path or model.params")
    if any(gpu.unified for gpu in gpus_in_use(job, ctx.machine)):
        return not_compared(estimate, f"needs {estimate.need_text} of unified memory, counted in memory.host")
    tightest = gpu_capacity(job, ctx.machine) if job.uses_cuda else None
    if tightest is None:
        card = smallest_card(estimate)
        advice = f"{'at least ' if estimate.gaps else 'fits '}{card}" if card else "no common card holds it"
        return not_compared(estimate, f"needs {estimate.need_text} per GPU; {advice}")
    number, room = tightest
    result = compare(estimate, room, f"free on GPU {number}" if room.free < room.capacity * 0.95 else "per GPU")
    if result.status == "pass":
        return result
    fixes = []
    if is_tight(estimate, room):
        from preflight.fixes.search import fixes_that_fit

        fixes = others_to_end(ctx, estimate, room, gpus_in_use(job, ctx.machine)[number].processes)
        fixes += fixes_that_fit(ctx, "gpu")
        if estimate.expected > room.capacity and (card := smallest_card(estimate)):
            fixes.append(Fix(f"use a larger GPU: {'at least ' if estimate.gaps else ''}{card}"))
        fixes = fixes or [Fix("shard the model over more GPUs") if estimate.expected > room.free else MEASURE]
    if room.most > room.capacity and may_get_other_gpus(job, ctx.machine):
        fixes.insert(0, NUMBER_AS_LISTED)
    result = _with_paging(result, estimate, room)
    is_adam = job.optimizer.name in ("adam", "adamw") and job.model.method == "full"
    return with_fixes(result, fixes, [SAME_STATE] if is_adam and estimate.sized_high > room.free * CROWDED else [])


def _with_paging(result: Result, estimate: Estimate, room: Capacity) -> Result:
    paged = estimate.pageable
    if not estimate.expected - paged <= room.free < estimate.expected:
        return result
    detail = "paged state moves to RAM when the GPU is full, so the job should run, with slower steps"
    return replace(result, summary=f"{result.summary}; fits by paging", details=(*result.details, detail))


def smallest_card(estimate: Estimate) -> str | None:
    """The smallest that holds the upper bound, or else the expected peak. With gaps, the least that could do."""
    needs = (estimate.expected,) if estimate.gaps else (estimate.sized_high, estimate.expected)
    return next((name for need in needs for name, size in CARDS.items() if need <= size), None)
