"""GPU memory."""

from dataclasses import replace

import preflight
from preflight import CARDS, Capacity, Context, Driver, Estimate, Fix, Result, check, release, size_text

from ..measured import with_gpu_run
from .comparison import compare, is_tight, measure_it, not_compared, others_to_end, overflows, with_fixes
from .growth import with_growth
from .vllm import with_vllm_share

BORDERLINE = 0.7  # of the capacity: beyond it, people try another optimizer

NUMBER_AS_LISTED = Fix(
    "CUDA may give the job a larger card of this machine; number them as nvidia-smi does, and choose",
    paste="export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=...",
)
SAME_STATE = "Adam and AdamW hold the same state, so swapping them saves nothing"


@check("memory.gpu")
def fits_on_the_gpu(ctx: Context) -> Result:
    """Each rank's peak fits in the free memory of its GPU."""
    result = with_growth(with_gpu_run(_judged(ctx), ctx), ctx, "gpu")
    batches = [fix for fix in result.fixes if list(fix.set or ()) == ["train.batch_size"]]  # a confirmed one is first
    return replace(result, fixes=tuple(fix for fix in result.fixes if fix not in batches[1:]))


def _judged(ctx: Context) -> Result:
    job, estimate, capacity = ctx.job, ctx.estimates.gpu, ctx.capacity("gpu")
    if not job.is_described:
        return Result.skip("no job was given")
    if job.launch.device == "cpu" or (estimate is None and not job.uses_cuda):
        return Result.skip("the job runs on the CPU")
    if estimate is None:
        return _not_sized(ctx)
    if any(gpu.unified for gpu in (ctx.machine.visible_gpus or ())[: job.launch.nproc]):
        return not_compared(estimate, f"needs {estimate.need_text} of unified memory, counted in memory.host")
    if capacity is None:
        return _without_a_card(ctx, estimate)
    result = with_vllm_share(_against(ctx, estimate, capacity), ctx, estimate, capacity)
    # A job is taken to use a GPU that is there, unless something in it hints that it does not.
    if job.origin("launch.device") == "guessed":
        return replace(result, rests_on=("launch.device",))
    return result


def _not_sized(ctx: Context) -> Result:
    model = ctx.job.model
    if model.factory:
        return Result.undecided("the model could not be sized", "trace it with --trace, or set model.params")
    if model.path or model.checkpoint:
        describe = Fix("set model.params, or point model.path at its folder")
        return Result.undecided(
            f"the model {model.path or model.checkpoint} could not be sized", [measure_it(ctx), describe]
        )
    return Result.undecided("the model is unknown", [measure_it(ctx), Fix("set model.path or model.params")])


def _without_a_card(ctx: Context, estimate: Estimate) -> Result:
    card = _smallest_card(ctx, estimate)
    if card is None:
        advice = "no single card is sure to hold it"
    elif estimate.gaps:
        advice = f"nothing smaller than {card} holds it"
    else:
        advice = f"fits {card}"
    result = not_compared(estimate, f"needs {estimate.need_text} per GPU; {advice}")
    if estimate.gaps and ctx.job.uses_cuda:
        fixes = (measure_it(ctx), *dict.fromkeys(Fix(gap.cure) for gap in estimate.gaps if gap.cure))
        return replace(result, status="warn", is_undecided=True, fixes=fixes)
    return result


def _against(ctx: Context, estimate: Estimate, capacity: Capacity) -> Result:
    is_busy = capacity.free < capacity.idle * 0.95 and not ctx.machine.is_imagined
    result = compare(ctx, estimate, capacity, f"free on GPU {capacity.gpu_number}" if is_busy else "per GPU")
    result = with_fixes(result, [], _remarks(ctx, estimate, capacity))
    if result.status == "pass":
        return _with_largest_batch(result, ctx, estimate)
    if not is_tight(estimate, capacity):
        return _with_limit_of_the_unknown(result, ctx, estimate)
    if result.is_undecided:
        return with_fixes(result, [measure_it(ctx)])
    result = with_fixes(result, _fixes(ctx, estimate, capacity))
    if estimate.expected - estimate.pageable <= capacity.free < estimate.expected:
        detail = "paged state moves to RAM when the GPU is full, so the job should run, with slower steps"
        return with_fixes(replace(result, summary=f"{result.summary}; fits by paging"), [], [detail])
    if overflows(estimate, capacity):
        detail = "Windows' driver moves the rest into RAM: the job may well run, many times slower"
        return with_fixes(replace(result, summary=f"{result.summary}; spills into RAM"), [], [detail])
    return result


def _with_largest_batch(result: Result, ctx: Context, estimate: Estimate) -> Result:
    batch = (estimate.fits_up_to or {}).get("train.batch_size")
    if not batch or batch <= (ctx.job.train.batch_size or 0):
        return result
    return replace(result, summary=f"{result.summary}; fits up to batch {batch:,}")


def _with_limit_of_the_unknown(result: Result, ctx: Context, estimate: Estimate) -> Result:
    """Where only the batch or the length is missing, the answer is how large it may be."""
    limits = estimate.fits_up_to or {}
    missing = {gap.key for gap in estimate.gaps}
    for key, wording in (("train.seq_len", "{:,} tokens"), ("train.batch_size", "batch {:,}")):
        if missing == {key} and key in limits:
            summary = f"fits up to {wording.format(limits[key])}; {preflight.own_name(ctx.job, key)} is not given"
            return replace(result, summary=summary, fixes=(Fix(f"set it, or tell us with --set {key}=N"),))
    return with_fixes(result, [measure_it(ctx)])


def _remarks(ctx: Context, estimate: Estimate, capacity: Capacity) -> list[str]:
    job, remarks = ctx.job, []
    limits = estimate.fits_up_to or {}
    if "train.batch_size" in limits and job.train.batch_size and not ctx.measurement:
        remarks.append(f"the largest batch that surely fits is {limits['train.batch_size']:,}")
    gpu = (ctx.machine.visible_gpus or ())[capacity.gpu_number]
    if gpu.least_memory and estimate.sized_high > gpu.least_memory:
        sizes = f"{size_text(gpu.least_memory)} or {size_text(capacity.idle)}"
        remarks.append(f"the job asks for {job.resources.gpu}, which may have {sizes}; --gpu says which")
    largest = max(estimate.terms, key=lambda term: term.expected, default=None)
    chose_adam = job.optimizer.name in ("adam", "adamw") and job.origin("optimizer.name") == "stated"
    is_borderline = capacity.free * BORDERLINE < estimate.expected <= capacity.free
    if chose_adam and not ctx.measurement and is_borderline and largest and largest.kind == "optimizer":
        remarks.append(SAME_STATE)
    return remarks


def _fixes(ctx: Context, estimate: Estimate, capacity: Capacity) -> list[Fix]:
    run = ctx.measurement
    if run and run.gpu.ran_out_of and not run.gpu.virtual:  # it ended there, so no change can be sized
        whole_run = ctx.measure_command.replace("measure", "measure --virtual", 1)
        return [Fix("learn what it needs, and the batch that fits", paste=whole_run)]
    fixes = []
    if capacity.most > capacity.idle + capacity.overflow and not ctx.machine.gpu_order_is_certain:
        fixes.append(NUMBER_AS_LISTED)
    gpu = (ctx.machine.visible_gpus or ())[capacity.gpu_number]
    fixes += others_to_end(ctx, estimate, capacity, gpu.processes)
    fixes += preflight.fixes_that_fit(ctx, "gpu")
    if estimate.expected > capacity.idle and (card := _smallest_card(ctx, estimate)):
        fixes.append(Fix(f"use a larger GPU: {card} or more" if estimate.gaps else f"use a larger GPU: {card}"))
    if fixes:
        return fixes
    if estimate.expected > capacity.free:
        return [Fix("no change of settings is enough here; `preflight plan` lists the GPUs that would hold it")]
    return [measure_it(ctx)]


def _smallest_card(ctx: Context, estimate: Estimate) -> str | None:
    """The smallest that holds the upper bound. With gaps, the least that could do."""
    need = estimate.expected if estimate.gaps else estimate.sized_high
    for card in CARDS:
        if card.is_rented and need <= card.usable and _can_run_on(ctx, card.capability):
            return card.description
    return None


def _can_run_on(ctx: Context, capability: str) -> bool:
    """Whether such a card has the job's number type, and the job's torch has code for it."""
    from ..cuda.targets import Support, support, targets_of  # at the top, it would register those checks before these

    if ctx.job.train.precision.startswith("bf16") and release(capability) < (8,):
        return False
    torch = ctx.machine.torch
    targets = targets_of(torch.archs or ())
    return not targets or support(targets, capability, torch.cuda, Driver()) != Support.NONE
