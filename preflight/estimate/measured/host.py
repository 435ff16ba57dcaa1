"""A node's RAM and /dev/shm, from the ranks that `measure` watched."""

from dataclasses import replace
from math import inf

from preflight.estimate import names
from preflight.estimate.host import estimate_host
from preflight.estimate.host.loader import GROWTH_HIGH, share_read
from preflight.estimate.host.processes import AGENT_HIGH, build_of, imported
from preflight.estimate.measured.baseline import MeasuredJob, measured_term
from preflight.estimate.terms import possible, times
from preflight.records.capacity import gpus_in_use
from preflight.records.estimate import Estimate, Estimates, Gap, Range, Term
from preflight.records.job import Job
from preflight.records.keys import KEYS
from preflight.records.units import MiB, size_text

STARTING = "start-up"
SCRIPT = "the script"
FIRST_RANK = "held by rank 0 alone"
OTHER_RANKS = "held by other ranks alone"
UNFILLED = "buffers yet to be filled"
SHARED_FILES = "files in /dev/shm"

# Real ranks differ a little, and do not peak at the same instant. See benchmarks/measure for how far.
RANK = Range(0.9, 1, 1.15)
STEP = Range(0.5, 1, 1.3)  # a step on the CPU leaves a different amount of freed memory in each rank's heap


def measured_host(measured: MeasuredJob, formulas: Estimates, shm: list[Term]) -> Estimate:
    """Return the peak of a node's RAM. `shm` is what it holds in /dev/shm while it trains."""
    host, ranks = measured.run.host, measured.job.launch.nproc
    always = _launcher(measured, formulas)
    if measured.job.uses_cuda and (measured.run.gpu.virtual or not measured.run.gpu.allocated):
        always += _kept(formulas.host, names.CUDA_RUNTIME)
    shift = _shift(measured)
    phases = {STARTING: [*always, *_starting(measured, shift)]}
    if host.rank_bytes:
        phases[names.TRAINING] = [*always, *_training(measured, formulas, shift), *shm]
    gaps = []
    if host.growth_bytes:
        cure = "see if it levels off: measure without --no-cycle"
        gaps.append(Gap(f"its growth of {size_text(host.growth_bytes)} a step", cure))
    has_seen_all = measured.run.outcome.evaluated or measured.run.is_whole
    estimate = Estimate.peak(phases, gaps, () if has_seen_all else ("evaluation",))
    if host.paired_bytes is None:
        return estimate
    # What rank 0 took while no other rank ran may be its own.
    certain = max(ranks * host.paired_bytes * RANK.low, estimate.low / ranks)
    return replace(estimate, low=min(estimate.low, round(certain)))


def _starting(measured: MeasuredJob, shift: int) -> list[Term]:
    host, job = measured.run.host, measured.job
    each, first = max(host.setup_bytes + shift, 0), host.first_rank_setup_bytes
    if job.model.load == "rank0" and "model.load" not in measured.changes and each > host.import_bytes:
        each, first = host.import_bytes, first + each - host.import_bytes
    script = measured_term(SCRIPT, "mixed", RANK * each)
    if _cpu_stood_in(measured):  # part of this peak may be tensors that a GPU would have held
        script = script._replace(low=max(script.low - host.step_bytes, 0))
    return [_each_rank(script, job), *_unlike_ranks(first, host.other_rank_setup_bytes, job), _shared_files(measured)]


def _training(measured: MeasuredJob, formulas: Estimates, shift: int) -> list[Term]:
    host, job = measured.run.host, measured.job
    script = max(host.rank_bytes + shift, min(host.import_bytes, host.rank_bytes))
    each = [
        measured_term(SCRIPT, "mixed", RANK * script),
        measured_term(names.CPU_STEP, "mixed", STEP * (0 if job.uses_cuda else host.step_bytes)),
        measured_term(names.WORKERS, "overhead", STEP * host.worker_bytes * measured.ratio("loader.num_workers")),
        measured_term(UNFILLED, "data", Range.exact(host.unfilled_bytes).uncertain()),
    ]
    unseen = [] if measured.run.outcome.saved or measured.run.is_whole else [names.GATHERED]
    if _cpu_stood_in(measured):
        unseen += [names.PINNED, names.OFFLOAD, names.UNIFIED]
    elif any(gpu.unified for gpu in gpus_in_use(job, measured.machine)):
        unified = Range(measured.run.gpu.allocated, measured.run.gpu.reserved, measured.run.gpu.reserved)
        each.append(measured_term(names.UNIFIED, "mixed", unified))
    return [
        *(_each_rank(term, job) for term in each),
        measured_term(f"{UNFILLED}, on rank 0", "data", Range.exact(host.first_rank_unfilled_bytes).uncertain()),
        *_unlike_ranks(host.first_rank_bytes, host.other_rank_bytes, job),
        *_copied_on_read(measured),
        *_kept(formulas.host, *unseen),
    ]


def _cpu_stood_in(measured: MeasuredJob) -> bool:
    return measured.job.uses_cuda and not measured.run.gpu.allocated


def _each_rank(term: Term, job: Job) -> Term:
    return times(term, job.launch.nproc, "rank")


def _unlike_ranks(first: int, other: int, job: Job) -> list[Term]:
    """What the last rank took without rank 0 may be all the others' at once, or each one's in its turn."""
    others = Range(0, max(other - first, 0), other * (job.launch.nproc - 1) * RANK.high)
    return [measured_term(FIRST_RANK, "mixed", RANK * first), measured_term(OTHER_RANKS, "mixed", others)]


def _kept(formula: Estimate | None, *wanted: str) -> list[Term]:
    """Return the formula's terms for what the run could not show."""
    return [term for term in (formula.terms if formula else ()) if term.name in wanted]


def _launcher(measured: MeasuredJob, formulas: Estimates) -> list[Term]:
    if measured.run.host.launcher_bytes:
        return [measured_term(names.LAUNCHER, "overhead", RANK * measured.run.host.launcher_bytes)]
    # It imports the same torch as the rank did.
    size = measured.run.host.import_bytes or imported(names.LAUNCHER, build_of(measured.job, measured.machine)).expected
    return [
        term.resized(Range.around(size, RANK.low if term.low else 0, AGENT_HIGH))._replace(formula="")
        for term in _kept(formulas.host, names.LAUNCHER)
    ]


def _copied_on_read(measured: MeasuredJob) -> list[Term]:
    """A few steps read few samples. Over an epoch, a forked worker copies the pages of all that it reads."""
    host, job = measured.run.host, measured.job
    if not (host.object_bytes > MiB and job.loader.num_workers and job.loader.start_method == "fork"):
        return []
    samples = host.samples or 1
    is_split = host.epoch_samples < samples  # without a DistributedSampler every rank reads it all
    readers = job if is_split else job.with_values({"launch.nproc": 1, "launch.nnodes": 1})
    epochs = job.train.epochs if job.loader.persistent_workers else 1
    expected = share_read(readers, host.object_bytes / samples, epochs or 1)
    high = min(GROWTH_HIGH * share_read(readers, host.object_bytes / samples, epochs or inf), RANK.high)
    worker = Term.of(names.WORKER_GROWTH, "data", Range(0, expected, high) * host.object_bytes)
    return [times(worker, job.launch.nproc * job.loader.num_workers, "worker")]


def _shared_files(measured: MeasuredJob) -> Term:
    return measured_term(SHARED_FILES, "data", Range.exact(measured.run.host.shm_file_bytes))


def shm_terms(measured: MeasuredJob, formulas: Estimates) -> list[Term]:
    """Return what a node holds in /dev/shm while it trains."""
    host, loader = measured.run.host, measured.job.loader
    queue = loader.num_workers * loader.prefetch_factor
    measured_queue = measured.run.observed_settings.get("loader.num_workers", 0) * measured.run.observed_settings.get(
        "loader.prefetch_factor", 0
    )
    # Only the queue follows the loader's settings. The rest may be a dataset that was moved there.
    batches = _held_batches(queue) * measured.ratio("train.batch_size") - _held_batches(measured_queue)
    size = max(host.shm_bytes + batches * host.batch_bytes, 0)
    # A worker may start its next batch before the last one is freed.
    high = (queue + 2) / (queue + 1) if queue else RANK.high
    queued = measured_term(names.QUEUED_BATCHES, "data", Range.around(size, RANK.low, high))
    terms = [_each_rank(queued, measured.job), _shared_files(measured), *_kept(formulas.shm, names.NCCL_BUFFERS)]
    if not measured_queue:  # it ran without workers
        terms += map(possible, _kept(formulas.shm, names.QUEUED_BATCHES))
    return terms


def _held_batches(queue: int) -> int:
    """The queue, and the batch that the loop holds."""
    return queue + 1 if queue else 0


def _shift(measured: MeasuredJob) -> int:
    """Return how far the formulas say that the changed settings move one rank."""
    measured_job = measured.as_measured(apart_from=tuple(key for key in measured.changes if KEYS[key].scales))
    if measured_job is measured.job:
        return 0

    def private(job: Job) -> int:
        terms = estimate_host(job.with_values({"loader.num_workers": 0}), measured.sizes, measured.machine).terms
        return sum(term.expected for term in terms if term.name != names.OPEN_BATCHES)

    return (private(measured.job) - private(measured_job)) // measured.job.launch.nproc
