"""The peak of a node's unreclaimable RAM: anonymous memory and /dev/shm, without page cache."""

from preflight.estimate import names
from preflight.estimate.data import cache_gaps
from preflight.estimate.gpu import estimate_gpu, estimate_step
from preflight.estimate.gpu.plan import UNSIZED_MODEL, Plan, names_a_model
from preflight.estimate.host.loader import cache_terms, loader_terms, parsing_terms
from preflight.estimate.host.processes import build_of, process_terms
from preflight.estimate.host.weights import broadcast_terms, gathering_terms, loading_terms, offload_terms
from preflight.estimate.shm import shm_terms
from preflight.estimate.terms import possible, times
from preflight.estimate.unmodelled import widened
from preflight.records.capacity import gpus_in_use
from preflight.records.estimate import Estimate, Gap, Term
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes

MALLOC_HIGH = 1.3  # glibc keeps freed tensors under 32 MiB in its heap, where the next ones may not fit


def estimate_host(job: Job, sizes: Sizes, machine: Machine) -> Estimate:
    plan = Plan.of(job, sizes)
    processes, cache = process_terms(job, machine), cache_terms(job, sizes)
    loading = loading_terms(plan, sizes) if plan else []
    step, gaps = _step_in_ram(job, sizes, machine)
    training = [
        *processes,
        *cache,
        *step,
        *(offload_terms(plan) if plan else []),
        *loader_terms(job, sizes, build_of(job, machine)),
        *shm_terms(job, sizes, machine),
        # A script that keeps the name of what `torch.load` returned holds it to the end.
        *(possible(term) for term in loading if term.name == names.LOADED_FILE),
    ]
    # Either of the model and the dataset may be loaded first.
    model = [possible(term) for term in loading if term.name == names.MODEL_IN_RAM]
    phases = {names.TRAINING: training}
    if loading:
        phases[names.LOADING_WEIGHTS] = [*processes, *loading, *map(possible, cache)]
    if parsing := [term for term in parsing_terms(job, sizes) if term.high]:
        phases[names.LOADING_DATA] = [*processes, *cache, *parsing, *model]
    if plan and (broadcast := broadcast_terms(plan)):
        phases[names.STARTING_DDP] = [*processes, *cache, *broadcast]
    if plan and (gathered := gathering_terms(plan, sizes)):
        phases[names.SAVING] = [*training, *gathered]

    if job.dataset.cache != "none":
        gaps += cache_gaps(job, sizes)
    if not plan and names_a_model(job):
        gaps.append(UNSIZED_MODEL)
    phases = {name: widened(terms, job) for name, terms in phases.items()}
    return Estimate.peak(phases, dict.fromkeys(gaps), _uncounted(job, plan))


def _step_in_ram(job: Job, sizes: Sizes, machine: Machine) -> tuple[list[Term], list[Gap]]:
    """The training step takes host RAM on a CPU, and on a GPU that has no memory of its own."""
    if not job.uses_cuda:
        step, name, margin = estimate_step(job, sizes), names.CPU_STEP, MALLOC_HIGH
    elif any(gpu.unified for gpu in gpus_in_use(job, machine)):
        step, name, margin = estimate_gpu(job, sizes, machine), names.UNIFIED, 1.0
    else:
        return [], []
    if step is None:
        return [], []
    rank = Term(name, step.low, step.expected, round(step.sized_high * margin), kind="overhead")
    return [times(rank, job.launch.nproc, "rank")], list(step.gaps)


def _uncounted(job: Job, plan: Plan | None) -> list[str]:
    has_model = plan is not None or names_a_model(job)
    has_dataset = bool(job.dataset.path or job.dataset.samples) or job.dataset.cache != "none"
    return [what for what, is_described in (("the model", has_model), ("the dataset", has_dataset)) if not is_described]
