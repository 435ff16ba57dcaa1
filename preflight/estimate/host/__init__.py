"""The peak of a node's unreclaimable RAM: anonymous memory and /dev/shm, without page cache."""

from preflight.estimate import names
from preflight.estimate.data import UNKNOWN_WORKERS, cache_gaps
from preflight.estimate.gpu import estimate_gpu, estimate_step
from preflight.estimate.gpu.plan import UNSIZED_MODEL, Plan, names_a_model
from preflight.estimate.host import weights
from preflight.estimate.host.loader import cache_terms, is_cached_per_rank, loader_terms, parsing_terms
from preflight.estimate.host.processes import build_of, process_terms
from preflight.estimate.shm import shm_terms
from preflight.estimate.terms import possible, times
from preflight.estimate.unmodelled import widened
from preflight.records.capacity import gpus_in_use
from preflight.records.estimate import Estimate, Gap, Range, Term
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes

MALLOC_HIGH = 1.3  # glibc keeps freed tensors under 32 MiB in its heap, where the next ones may not fit


def estimate_host(job: Job, sizes: Sizes, machine: Machine) -> Estimate:
    """Estimate the most RAM that a node holds, from start-up to the first saved checkpoint."""
    plan = Plan.of(job, sizes)
    processes, cache = process_terms(job, machine), cache_terms(job, sizes)
    loading = weights.loading_terms(plan, sizes) if plan else []
    training = [
        *processes,
        *cache,
        *(weights.offload_terms(plan, sizes) if plan else []),
        *loader_terms(job, sizes, build_of(job, machine)),
        *shm_terms(job, sizes, machine),
        # A script that keeps the name of what `torch.load` returned holds it to the end.
        *(possible(term) for term in loading if term.name == names.LOADED_FILE),
    ]
    step, gaps = _step_in_ram(job, sizes, machine)
    phases = {names.TRAINING: widened(training, job) + step}

    # Either of the model and the dataset may be loaded first.
    if parsing := [term for term in parsing_terms(job, sizes) if term.high]:
        model = [possible(term) for term in loading if term.name == names.MODEL_IN_RAM]
        phases[names.LOADING_DATA] = widened([*processes, *cache, *parsing, *model], job)
    if plan:
        loading += weights.further_loading_terms(plan, sizes)
        phases[names.LOADING_WEIGHTS] = widened([*processes, *loading, *map(possible, cache)], job, is_loading=True)
        phases[names.STARTING_DDP] = widened([*processes, *cache, *weights.broadcast_terms(plan)], job)
        phases[names.SAVING] = phases[names.TRAINING] + widened(weights.gathering_terms(plan, sizes), job)

    if job.dataset.cache != "none":
        gaps += cache_gaps(job, sizes)
    if not plan and names_a_model(job):
        gaps.append(UNSIZED_MODEL)
    return Estimate.peak(phases, dict.fromkeys(gaps), _uncounted(job, plan))


def _step_in_ram(job: Job, sizes: Sizes, machine: Machine) -> tuple[list[Term], list[Gap]]:
    """The training step takes host RAM on a CPU, and on a GPU that has no memory of its own."""
    if not job.uses_cuda:
        step, name, margin = estimate_step(job, sizes, machine), names.CPU_STEP, MALLOC_HIGH
    elif any(gpu.unified for gpu in gpus_in_use(job, machine)):
        step, name, margin = estimate_gpu(job, sizes, machine), names.UNIFIED, 1.0
    else:
        return [], []
    if step is None:
        return [], []
    size = Range(step.low, step.expected, step.sized_high * margin)
    return [times(Term.of(name, "mixed", size, unknown=step.widest_unknown), job.launch.nproc, "rank")], list(step.gaps)


def _uncounted(job: Job, plan: Plan | None) -> list[str]:
    uncounted = []
    if plan is None and not names_a_model(job):
        uncounted.append("the model")
    if not (job.dataset.path or job.dataset.samples) and job.dataset.cache == "none":
        uncounted.append("the dataset")
    # Workers matter where they can copy a cache. In another program's job, `high` allows for them.
    if (
        is_cached_per_rank(job)
        and job.origin("loader.num_workers") == "default"
        and job.is_certain("loader.num_workers")
    ):
        uncounted.append(UNKNOWN_WORKERS.what)
    return uncounted
