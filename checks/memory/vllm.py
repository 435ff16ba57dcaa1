"""Does a colocated vLLM fit in the share of the GPU that it is given?"""

from dataclasses import replace
from math import ceil

from preflight import Capacity, Context, Estimate, Fix, GiB, Result, size_text

LEAST_BESIDE_WEIGHTS = GiB  # for its activations, and a cache of a few sequences
ROOMY_CACHE = 4 * GiB
LARGEST_SHARE = 0.9

_OWN_GPUS = Fix("run vLLM as a server, on GPUs of its own", set={"generation.engine": "server"})


def with_vllm_share(result: Result, ctx: Context, estimate: Estimate, capacity: Capacity) -> Result:
    """Warn where vLLM's own copy of the weights leaves it no cache, so that it refuses to start."""
    share, weights = ctx.job.generation.memory_fraction, estimate.vllm_weights
    if not share or not weights or weights + LEAST_BESIDE_WEIGHTS <= share * capacity.idle:
        return result
    problem = f"vLLM gets {size_text(share * capacity.idle)}, but its weights alone take {size_text(weights)}"
    if result.status == "fail":
        return replace(result, details=(*result.details, problem))
    fixes = [*_larger_share(ctx, weights, capacity), _OWN_GPUS]
    return Result.warn(problem, fixes, details=[f"with its share of {share:.0%}, the job {result.summary}"])


def _larger_share(ctx: Context, weights: int, capacity: Capacity) -> list[Fix]:
    """Offer a share that holds vLLM, where the training still fits beside it or while it sleeps."""
    share = ceil(20 * (weights + ROOMY_CACHE) / capacity.idle) / 20
    if share > LARGEST_SHARE:
        return []
    awake = {"generation.memory_fraction": share}
    asleep = {**awake, "generation.sleeps": True}
    for changes, more in ((awake, ""), (asleep, ", and let it sleep while the model trains")):
        estimate = ctx.what_if(changes).estimates.gpu
        if estimate and estimate.expected <= capacity.free:
            return [Fix(f"give vLLM {share:.0%} of each GPU{more}", set=changes)]
    return []
