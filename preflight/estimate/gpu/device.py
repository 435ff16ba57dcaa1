"""What a GPU holds besides the step's tensors."""

from dataclasses import replace

from preflight.estimate.data import cache_gaps, cache_size
from preflight.estimate.gpu.overhead import context_term, nccl_terms
from preflight.estimate.gpu.plan import HALF, UNSIZED_MODEL, Plan
from preflight.estimate.gpu.state import PAGED_STATE, quantized_bytes
from preflight.estimate.gpu.step import Phases, phases_of
from preflight.estimate.terms import possible
from preflight.records.estimate import Estimate, Term
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes

# Memory that the allocator holds and cannot reuse, as shares of what lasts through a step and of what comes and goes.
# Set from the published runs in benchmarks/gpu_memory: gathering and scattering on side streams strands far more.
EXPECTED_SLACK = 0.05  # of what comes and goes; a full allocator returns its free blocks and tries again
LEAST_HIGH_SLACK = (0.1, 0.15)  # however wide the other terms' ranges are
HIGH_SLACK = (0.1, 0.4)
SHARDED_HIGH_SLACK = (0.3, 1.0)


def estimate_gpu(job: Job, sizes: Sizes, machine: Machine) -> Estimate | None:
    """The step, with a dataset that is kept there, the CUDA context, NCCL and allocator slack."""
    plan, holds_dataset = Plan.of(job, sizes), job.dataset.cache == "gpu"
    if plan is None and not holds_dataset:
        return None
    no_step: Phases = {"": []}
    lasting, phases, gaps = phases_of(plan, sizes) if plan else ([], no_step, [UNSIZED_MODEL])
    shares = SHARDED_HIGH_SLACK if plan and plan.strategy != "ddp" else HIGH_SLACK
    dataset = []
    if holds_dataset:
        dataset, gaps = [*filter(None, [cache_size(job, sizes)])], gaps + cache_gaps(job, sizes)
    fixed = [*dataset, *_unquantized_experts(plan, sizes), context_term(machine), *nccl_terms(job)]
    whole = {name: [*lasting, *terms, *fixed, _slack(lasting, terms, shares)] for name, terms in phases.items()}
    estimate = Estimate.peak(whole, gaps)
    # bitsandbytes allocates paged state itself, so torch does not count it.
    counted = [term for term in lasting + dataset if term.name != PAGED_STATE]
    allocated = _expected(counted) + max(map(_expected, phases.values()))
    return replace(
        estimate, allocated=allocated, reserved=round(allocated * 1.09), parameters=plan.total if plan else None
    )


def _unquantized_experts(plan: Plan | None, sizes: Sizes) -> list[Term]:
    """Under transformers 5 a layer's experts are one tensor, which bitsandbytes leaves as it is."""
    if not (plan and plan.architecture and plan.quant_bits and sizes.model and not sizes.model.quant_bits):
        return []
    stacks, ranks = plan.architecture.stacks, plan.job.world_size if plan.shards_weights else 1
    count = sum(stack.repeats * linear.weights for stack in stacks for linear in stack.linears if linear.copies > 1)
    return [
        possible(plan.term("experts that transformers 5 keeps in 16 bits", count, HALF - quantized_bytes(plan), ranks))
    ]


def _expected(terms: list[Term]) -> int:
    return sum(term.expected for term in terms)


def _slack(lasting: list[Term], passing: list[Term], shares: tuple[float, float]) -> Term:
    """The shares were read off whole runs, so they already cover some of the doubt in the other terms."""
    least, whole = (
        share[0] * _expected(lasting) + share[1] * _expected(passing) for share in (LEAST_HIGH_SLACK, shares)
    )
    doubt = sum(term.high - term.expected for term in passing)
    return Term(
        "allocator slack",
        0,
        round(EXPECTED_SLACK * _expected(passing)),
        round(max(whole - doubt, least)),
        kind="overhead",
    )
