"""The peak of one GPU: the step's tensors, and what the GPU holds besides."""

from dataclasses import replace
from math import hypot

from preflight.estimate.data import cache_gaps, cache_size
from preflight.estimate.gpu.inference import vllm_weights
from preflight.estimate.gpu.optimizer import PAGED_STATE
from preflight.estimate.gpu.overhead import SLACK, context_term, cublas_workspace_term, nccl_terms
from preflight.estimate.gpu.plan import UNSIZED_MODEL, Plan
from preflight.estimate.gpu.step import Phase, phases_of
from preflight.estimate.terms import uncertain
from preflight.records.capacity import gpus_in_use
from preflight.records.estimate import Estimate, Range, Term, total_size
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes

# Memory that the allocator holds and cannot reuse, as a share of what lasts through a step and of what comes and goes.
# On an H100, 51 runs needed 1.04 times their allocated peak at the median, and 1.13 at most. A full allocator returns
# its free blocks and tries again, so none of it is certain.
LASTING_SLACK = Range(0, 0, 0.03)
PASSING_SLACK = Range(0, 0.05, 0.15)
SHARDED_SLACK = Range(0, 0.07, 0.2)  # gathering and scattering on side streams strands more
# What it keeps beside the allocated peak where the card has room: 9% on the H100, 25% in published sharded runs.
ROOMY_RESERVE = 1.09
SHARDED_ROOMY_RESERVE = 1.25

SPREADING_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
UNEVEN_LAYERS = 2.0  # a margin: accelerate balances the weights, and knows nothing of activations


def estimate_gpu(job: Job, sizes: Sizes, machine: Machine) -> Estimate | None:
    """Estimate the step, with a dataset that is kept on the GPU, the CUDA context, NCCL and allocator slack."""
    plan, holds_dataset = Plan.of(job, sizes, machine), job.dataset.cache == "gpu"
    if plan is None and not holds_dataset:
        return None
    phases, gaps = {"": Phase([], [])}, [UNSIZED_MODEL]
    if plan:
        card = next((gpu.memory for gpu in gpus_in_use(job, machine)), None)
        phases, gaps = phases_of(plan, sizes, card)
        if (cards := _cards_of_one_rank(job, machine)) > 1:
            phases = {name: _spread(phase, cards) for name, phase in phases.items()}
    tensors = [cublas_workspace_term(machine)]
    if holds_dataset:
        tensors += filter(None, [cache_size(job, sizes)])
        gaps += cache_gaps(job, sizes)

    is_sharded = plan is not None and plan.shards_weights
    beside = [*tensors, context_term(machine), *nccl_terms(job)]
    held, allocated, pageable = {}, 0, 0
    for name, phase in phases.items():
        # bitsandbytes allocates paged state itself, so torch does not count it.
        pageable = sum(term.expected for term in phase.lasting if term.name == PAGED_STATE)
        lasting, passing = total_size(phase.lasting), total_size(phase.passing)
        held[name] = [*phase.lasting, *phase.passing, *beside, _slack(lasting, passing, is_sharded)]
        allocated = max(allocated, round(lasting.expected + passing.expected) - pageable)
    allocated += sum(term.expected for term in tensors)
    return replace(
        Estimate.peak(held, gaps),
        allocated=allocated,
        reserved=round(allocated * (SHARDED_ROOMY_RESERVE if is_sharded else ROOMY_RESERVE)),
        pageable=pageable,
        parameters=plan.total if plan else None,
        vllm_weights=vllm_weights(plan) if plan else None,
    )


def _cards_of_one_rank(job: Job, machine: Machine) -> int:
    """With such a `device_map`, a single process puts the layers on all the GPUs that it sees."""
    if job.world_size > 1 or job.model.device_map not in SPREADING_MAPS:
        return 1
    return len(machine.visible_gpus or ())


def _spread(phase: Phase, cards: int) -> Phase:
    """The layers are dealt out whole, so one card gets more than its share. The logits all stay on one."""
    share = Range(1, 1, min(UNEVEN_LAYERS, cards)) / cards

    def part(term: Term) -> Term:
        if term.kind == "logits":
            return uncertain(term)
        formula = f"{term.formula} / {cards} GPUs" if term.formula else ""
        return term.resized(term.size * share)._replace(formula=formula)

    return Phase([*map(part, phase.lasting)], [*map(part, phase.passing)])


def _slack(lasting: Range, passing: Range, is_sharded: bool) -> Term:
    """The worst slack and the greediest kernels seldom meet, so their excesses add as independent errors do."""
    slack = LASTING_SLACK * lasting.expected + (SHARDED_SLACK if is_sharded else PASSING_SLACK) * passing.expected
    doubt = lasting.high - lasting.expected + passing.high - passing.expected
    excess = hypot(doubt, slack.high - slack.expected) - doubt
    return Term.of(SLACK, "overhead", Range(0, slack.expected, slack.expected + excess))
