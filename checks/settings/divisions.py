"""Sizes that a framework wants to divide evenly."""

import math
from collections.abc import Iterator
from dataclasses import replace

from preflight import TRAINERS, Context, Fix, Result, plural, satisfies

GRPO_COUNTS_ACCUMULATION = ">=0.17"  # TRL 0.15 and 0.16 divide one step's batch; 0.14 divides nothing
GRPO_DIVIDES = ">=0.15"
MAX_GROUP = 1024

_RANKS = ("launch.nproc", "launch.nnodes")
_EXACT_BATCH = ("megatron", "nemo", "torchtitan")  # as DeepSpeed does; other frameworks round
_DEGREES = ("train.tensor_parallel", "train.pipeline_parallel", "train.context_parallel")


def uneven_divisions(ctx: Context) -> Iterator[Result]:
    """Yield a finding for each size that does not divide."""
    for rule in (_ranks, _heads, _global_batch, _generation_batch, _groups):
        if finding := rule(ctx):
            yield replace(finding, point="gpu step")


def _knows_ranks(ctx: Context) -> bool:
    """Nearly any size fails to divide by a guess, or by the one rank of a config without its launch command."""
    job = ctx.job
    origins = job.origin("launch.nproc"), job.origin("launch.nnodes")
    return "guessed" not in origins and (origins[0] != "default" or job.launch.launcher == "none")


def _ranks(ctx: Context) -> Result | None:
    job, train = ctx.job, ctx.job.train
    per_copy = train.tensor_parallel * train.pipeline_parallel * train.context_parallel
    if job.world_size % per_copy == 0 or not _knows_ranks(ctx):
        return None
    keys = [key for key in _DEGREES if job.value(key) > 1]
    return Result.fail(
        f"{plural(job.world_size, 'rank')} cannot be split into groups of {per_copy}",
        f"launch a multiple of {per_copy} ranks, or lower the parallelism",
        details=[" × ".join(f"{key} {job.value(key)}" for key in keys)],
        subject="parallelism",
        rests_on=[*_RANKS, *keys],
        rule="fact" if job.is_in_our_format else None,  # a framework may place its ranks in a way of its own
    )


def _heads(ctx: Context) -> Result | None:
    size, degree = ctx.sizes.model, ctx.job.train.tensor_parallel
    if size is None or size.architecture is None or size.guessed or size.approximate:
        return None
    heads = next((layers.heads for layers in size.architecture.stacks if layers.heads % degree), None)
    if heads is None:
        return None
    fewer = max(number for number in range(1, min(degree, heads + 1)) if heads % number == 0)
    return Result.warn(  # DeepSpeed's own tensor parallelism takes uneven shares
        f"{heads} attention heads cannot be split over {degree} ranks",
        Fix(f"split each layer over {plural(fewer, 'rank')}", set={"train.tensor_parallel": fewer}),
        subject="heads",
    )


def _global_batch(ctx: Context) -> Result | None:
    job, train = ctx.job, ctx.job.train
    deepspeed = next((need for need in job.needs if need.name == "deepspeed"), None)
    if not train.global_batch_size or not train.batch_size or not _knows_ranks(ctx):
        return None
    rule = None
    if train.framework in _EXACT_BATCH:
        reasons: tuple[str, ...] = ("train.framework",)
    elif deepspeed and deepspeed.is_implied:
        reasons = deepspeed.rests_on
        if job.parallelism.data == job.world_size:  # otherwise the ranks that DeepSpeed counts depend on the script
            rule = "global-batch"
    else:
        return None
    ranks = job.parallelism.data
    product = train.batch_size * train.grad_accum * ranks
    would_divide = train.global_batch_size % (train.batch_size * ranks) == 0
    if product == train.global_batch_size or (would_divide and job.origin("train.grad_accum") == "guessed"):
        return None
    factors = []
    if train.global_batch_size % ranks == 0:  # otherwise no batch and no accumulation would do
        factors = [key for key in ("train.batch_size", "train.grad_accum") if job.origin(key) != "default"]
    return Result.fail(
        f"the global batch is {train.global_batch_size}, and its parts make {product}",
        Fix(f"use a global batch of {product}", set={"train.global_batch_size": product}),
        details=[f"batch {train.batch_size} × accumulation {train.grad_accum} × {plural(ranks, 'rank')} = {product}"],
        subject="global-batch",
        rests_on=[*reasons, *_RANKS, *factors, "train.global_batch_size"],
        rule=rule,
    )


def _compares_generations(ctx: Context) -> bool:
    train = ctx.job.train
    is_trainer = train.framework in (*TRAINERS, None)
    return is_trainer and train.objective != "ppo" and bool(train.batch_size) and _knows_ranks(ctx)


def _generation_batch(ctx: Context) -> Result | None:
    """TRL trains on what it has generated in whole steps."""
    job = ctx.job
    generated, batch = job.generation.batch_size or 0, job.train.batch_size or 1
    if not _compares_generations(ctx) or job.origin("generation.batch_size") != "stated" or generated % batch == 0:
        return None
    smaller = max(size for size in range(1, min(batch, MAX_GROUP)) if generated % size == 0)
    return Result.fail(
        f"the {generated} sequences that a rank generates do not divide into batches of {batch}",
        [
            Fix(f"use batch size {smaller}", set={"train.batch_size": smaller}),
            Fix(f"make generation_batch_size a multiple of {batch * job.world_size}"),
        ],
        subject="generation-batch",
        rests_on=["train.batch_size", "generation.batch_size", "train.objective", *_RANKS, *job.framework_keys],
        rule="generation-batch",
    )


def _groups(ctx: Context) -> Result | None:
    """TRL deals each prompt's completions out over all ranks."""
    job, group = ctx.job, ctx.job.generation.group_size
    trl = ctx.machine.package_version("trl")
    if not group or not _compares_generations(ctx) or satisfies(trl, GRPO_DIVIDES) is False:
        return None
    keys = ["train.batch_size", "train.grad_accum"]
    if satisfies(trl, GRPO_COUNTS_ACCUMULATION) is False:
        keys = ["train.batch_size"]
    elif job.generation.batch_size:
        keys = ["generation.batch_size"]
    factors = [*(job.value(key) for key in keys), job.world_size]
    batch = math.prod(factors)
    if batch % group == 0:
        return None
    sizes = [size for size in range(2, 2 * min(group, MAX_GROUP)) if batch % size == 0]
    fixes = [Fix(f"make the batch over all ranks a multiple of {group}")]
    if nearest := min(sizes, key=lambda size: abs(size - group), default=None):
        fixes.insert(0, Fix(f"generate {nearest} for each prompt", set={"generation.group_size": nearest}))
    return Result.fail(
        f"a batch of {batch} does not divide into groups of {group} generations",
        fixes,
        details=[" × ".join(f"{name} {factor}" for name, factor in zip([*keys, "ranks"], factors, strict=True))],
        subject="generations",
        rests_on=[*keys, *_RANKS, "generation.group_size", *job.framework_keys],
        rule="generations",
    )
