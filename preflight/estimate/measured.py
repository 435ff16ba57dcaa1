"""Putting what `measure` saw of one rank in place of the formulas' terms."""

from dataclasses import replace
from math import inf
from typing import Any

from preflight.estimate import names
from preflight.estimate.gpu.device import estimate_gpu
from preflight.estimate.gpu.overhead import context_term, nccl_terms
from preflight.estimate.host import estimate_host
from preflight.estimate.host.loader import GROWTH_HIGH, share_read
from preflight.estimate.host.processes import AGENT_HIGH, build_of, imported
from preflight.estimate.terms import possible, times
from preflight.records.estimate import Estimate, Estimates, Gap, Range, Term
from preflight.records.job import Job
from preflight.records.keys import KEYS, Measured
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes
from preflight.records.spec import JobSpec
from preflight.records.units import size_text

STARTING = "start-up"
SCRIPT = "the script"
FIRST_RANK = "held by rank 0 alone"
SHARED_FILES = "files in /dev/shm"
TENSORS = "torch's tensors"
RESERVE = "torch's reserve"

# Real ranks differ a little, and do not peak at the same instant. See benchmarks/measure for how far.
RANK_LOW, RANK_HIGH = 0.9, 1.15
STEP_LOW, STEP_HIGH = 0.5, 1.3  # a step on the CPU leaves a different amount of freed memory in each rank's heap
GUESS_HIGH = 1.25  # a margin, not a measurement: nobody has seen the changed job run

UNFINISHED = Gap("what the script had not reached", "let `preflight measure` finish its steps")

_SHAPES_NO_MEMORY = ("train.output_dir", "train.keep_checkpoints", "train.epochs", "model.factory", "model.input_shape")


def is_watched(key: str) -> bool:
    """Whether a measurement depends on this key."""
    is_job = key.startswith(("model.", "train.", "optimizer.", "dataset.", "loader."))
    return (is_job and key not in _SHAPES_NO_MEMORY) or key in ("launch.nproc", "launch.nnodes")


def changed_settings(spec: JobSpec) -> dict[str, Any]:
    """The keys that differ from the measured job's, with the values that it had."""
    then = {**(spec.value("measured.given") or {}), **(spec.value("measured.seen") or {})}
    stated = {key: one.value for key, one in spec.settings.items() if is_watched(key) and one.origin != "default"}
    before = {key: then.get(key, KEYS[key].default) for key in stated}
    return {key: before[key] for key, value in stated.items() if value not in (before[key], "auto")}


def apply_measured(formulas: Estimates, job: Job, sizes: Sizes, machine: Machine) -> Estimates:
    job = replace(job, measured=_filled(job.measured))
    changes = changed_settings(job.spec)
    if (ranks := job.measured.seen.get("launch.nproc", job.launch.nproc)) != job.launch.nproc:
        changes["launch.nproc"] = ranks
    is_stale = any(one.origin == "guessed" for key, one in job.settings.items() if key.startswith("measured."))
    is_guess = bool(changes) or is_stale or bool(job.measured.gpu_allocated and not job.uses_cuda)
    shm = _shm_terms(job, formulas)
    host = _host(job, formulas, machine, shm, _host_shift(job, sizes, machine, changes))
    gpu = _gpu(job, formulas, machine, _gpu_shift(job, sizes, machine, changes))
    return formulas._replace(
        host=_trusted(host, formulas.host, job, is_guess),
        shm=_trusted(Estimate.peak({names.TRAINING: shm}), formulas.shm, job, is_guess),
        gpu=_trusted(gpu, formulas.gpu, job, is_guess) if gpu else formulas.gpu,
    )


def _filled(measured: Measured) -> Measured:
    """The keys have no defaults, or every job would list them."""
    absent = [name for name, value in vars(measured).items() if value is None]
    blanks: dict[str, Any] = {name: 0 for name in absent if KEYS[f"measured.{name}"].kind in ("size", "natural")}
    return replace(measured, **blanks, seen=measured.seen or {})


def _trusted(estimate: Estimate, formula: Estimate | None, job: Job, is_guess: bool) -> Estimate:
    """No failure rests on a guess, and a run that was cut short is only a lower bound."""
    formula = formula or Estimate(0, 0, 0, "", ())
    if is_guess or not job.is_certain("launch.nproc"):
        low = min(formula.low, estimate.expected) if is_guess else estimate.low // job.launch.nproc
        high = estimate.high and round(estimate.high * GUESS_HIGH)
        terms = tuple(term._replace(measured=term.measured and not is_guess) for term in estimate.terms)
        estimate = replace(estimate, low=low, high=high, terms=terms)
    if job.measured.finished:
        return estimate
    larger = max(estimate, formula, key=lambda one: one.expected)
    if estimate.expected == 0 and estimate.phase == names.TRAINING:  # it got nowhere near /dev/shm
        return formula
    return replace(larger, low=max(estimate.low, formula.low), high=None, gaps=(UNFINISHED,), uncounted=())


def _measured(name: str, size: float, low: float = RANK_LOW, high: float = RANK_HIGH) -> Term:
    return Term.of(name, "mixed", Range.around(max(size, 0), low, high))._replace(measured=True)


def _each_rank(term: Term, job: Job) -> Term:
    return times(term, job.launch.nproc, "rank")._replace(measured=term.measured)


def _kept(formula: Estimate | None, *wanted: str) -> list[Term]:
    """The formula's terms for what one pretend rank cannot show."""
    return [term for term in (formula.terms if formula else ()) if term.name in wanted]


def _host(job: Job, formulas: Estimates, machine: Machine, shm: list[Term], shift: int) -> Estimate:
    seen = job.measured
    lacked_gpu = job.uses_cuda and not seen.gpu_allocated
    always = [*_launcher(job, formulas, machine), *(_kept(formulas.host, names.CUDA_RUNTIME) if lacked_gpu else [])]
    setup, first = seen.setup_bytes + shift, seen.first_rank_setup_bytes
    loads_once = job.model.load == "rank0" and "model.load" not in changed_settings(job.spec)
    if loads_once and setup > seen.import_bytes:
        setup, first = seen.import_bytes, first + setup - seen.import_bytes
    start = _measured(SCRIPT, setup)
    if lacked_gpu:  # part of this peak may be tensors that a GPU would have held
        start = start._replace(low=max(start.low - seen.step_bytes, 0))
    alone = _first_rank(first, 1 if loads_once else job.launch.nproc)
    phases = {STARTING: [*always, _each_rank(start, job), alone, *_kept_files(job)]}
    if seen.rank_bytes:
        step = _measured(names.CPU_STEP, 0 if job.uses_cuda else seen.step_bytes, STEP_LOW, STEP_HIGH)
        workers = _measured(names.WORKERS, seen.worker_bytes * _ratio(job, "loader.num_workers"), STEP_LOW, STEP_HIGH)
        rank = _measured(SCRIPT, max(seen.rank_bytes + shift, min(seen.import_bytes, seen.rank_bytes)))
        phases[names.TRAINING] = [
            *always,
            *(_each_rank(term, job) for term in (rank, step, workers)),
            _first_rank(seen.first_rank_bytes, job.launch.nproc),
            *_copied_on_read(job),
            *shm,
            *_kept(formulas.host, names.UNIFIED, names.GATHERED),
            *(_kept(formulas.host, names.PINNED, names.OFFLOAD) if lacked_gpu else []),
        ]
    growth = Gap(f"its growth of {size_text(seen.growth_bytes)} a step", "see if it levels off: measure --steps 50")
    return Estimate.peak(phases, [growth] if seen.growth_bytes else [], ["evaluation"])


def _launcher(job: Job, formulas: Estimates, machine: Machine) -> list[Term]:
    """It imports the same torch as the rank did."""
    size = job.measured.import_bytes or imported(names.LAUNCHER, build_of(job, machine)).expected
    return [
        Term.of(term.name, "overhead", Range.around(size, RANK_LOW * bool(term.low), AGENT_HIGH))
        for term in _kept(formulas.host, names.LAUNCHER)
    ]


def _first_rank(size: int, most_holders: int) -> Term:
    """The other ranks may take as much in a branch of their own."""
    return _measured(FIRST_RANK, size, high=RANK_HIGH * most_holders)


def _copied_on_read(job: Job) -> list[Term]:
    """A few steps read few samples. Over an epoch, a forked worker copies the pages of all that it reads."""
    seen, workers = job.measured, job.loader.num_workers
    if not (seen.object_bytes and workers and job.loader.start_method == "fork"):
        return []
    samples = seen.samples or 1
    is_split = seen.epoch_samples < samples  # without a DistributedSampler every rank reads it all
    readers = job if is_split else job.with_values({"launch.nproc": 1, "launch.nnodes": 1})
    epochs = job.train.epochs if job.loader.persistent_workers else 1
    expected = share_read(readers, seen.object_bytes / samples, epochs or 1)
    high = min(GROWTH_HIGH * share_read(readers, seen.object_bytes / samples, epochs or inf), RANK_HIGH)
    worker = Term.of(names.WORKER_GROWTH, "data", Range(0, expected, high) * seen.object_bytes)
    return [times(worker, job.launch.nproc * workers, "worker")]


def _kept_files(job: Job) -> list[Term]:
    return [_measured(SHARED_FILES, job.measured.shm_file_bytes, 1, 1)]


def _shm_terms(job: Job, formulas: Estimates) -> list[Term]:
    seen = job.measured
    now = job.loader.num_workers * job.loader.prefetch_factor
    then = seen.seen.get("loader.num_workers", 0) * seen.seen.get("loader.prefetch_factor", 0)
    # Only the queue follows the loader's settings. The rest may be a dataset that was moved there.
    batches = (now + bool(now)) * _ratio(job, "train.batch_size") - (then + bool(then))
    size = seen.shm_bytes + batches * seen.batch_bytes
    # A worker may start its next batch before the last one is freed.
    queued = _measured(names.QUEUED_BATCHES, size, high=(now + 2) / (now + 1) if now else RANK_HIGH)
    unseen = [] if then else map(possible, _kept(formulas.shm, names.QUEUED_BATCHES))  # it ran without workers
    return [_each_rank(queued, job), *_kept_files(job), *_kept(formulas.shm, names.NCCL_BUFFERS), *unseen]


def _ratio(job: Job, key: str) -> float:
    """Of the value now to the one that was measured."""
    now, then = job.value(key), job.measured.seen.get(key)
    return float(now / then) if then and now is not None else 1.0


def _gpu(job: Job, formulas: Estimates, machine: Machine, shift: int) -> Estimate | None:
    seen = job.measured
    if not seen.gpu_allocated or job.launch.device == "cpu":
        return None
    allocated = max(seen.gpu_allocated + shift, 0)
    # A full allocator hands its free blocks back and tries again, so none of the reserve is certain.
    reserve = _measured(RESERVE, seen.gpu_reserved - seen.gpu_allocated, 0, 1)
    terms = [_measured(TENSORS, allocated, 1, 1), reserve, context_term(machine), *nccl_terms(job)]
    estimate = Estimate.peak({names.TRAINING: terms}, uncounted=["longer batches later on"])
    return replace(estimate, allocated=allocated, parameters=formulas.gpu.parameters if formulas.gpu else None)


def _host_shift(job: Job, sizes: Sizes, machine: Machine, changes: dict[str, Any]) -> int:
    """How far the formulas say that the changed settings move one rank."""
    others = {key: value for key, value in changes.items() if not KEYS[key].scales and _can_restore(key, value)}
    if not others:
        return 0

    def private(one: Job) -> int:
        terms = estimate_host(one.with_values({"loader.num_workers": 0}), sizes, machine).terms
        return sum(term.expected for term in terms if term.name != names.OPEN_BATCHES)

    return (private(job) - private(job.with_values(others))) // job.launch.nproc


def _gpu_shift(job: Job, sizes: Sizes, machine: Machine, changes: dict[str, Any]) -> int:
    known = {key: value for key, value in changes.items() if _can_restore(key, value)}
    if not known or not job.measured.gpu_allocated:
        return 0
    now, then = (estimate_gpu(one.on_gpu(), sizes, machine) for one in (job, job.with_values(known)))
    return (now.allocated or 0) - (then.allocated or 0) if now and then else 0


def _can_restore(key: str, value: Any) -> bool:
    """An earlier value that was unknown, or a file that is no longer sized, gives nothing to compare with."""
    return value is not None and KEYS[key].kind != "path"
