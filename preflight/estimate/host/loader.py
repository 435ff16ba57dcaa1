"""What the dataset and the DataLoaders hold in private RAM."""

from math import inf

from preflight.estimate import names
from preflight.estimate.data import batch_bytes, cache_size, holds_arrays, sample_count
from preflight.estimate.host.processes import Build, imported
from preflight.estimate.terms import times
from preflight.records.estimate import Range, Term
from preflight.records.job import Job
from preflight.records.sizes import Sizes
from preflight.records.units import PAGE_BYTES

PAGE_TABLES_HIGH = 1.02  # measured: page tables add up to 2%
GROWTH_HIGH = 1.6  # the formula was at worst 28% too low, with 12 workers
WORKER_HIGH = 4.0  # a full garbage collection after the fork copies the imported modules' objects: 50 MiB, measured


def is_cached_per_rank(job: Job) -> bool:
    return job.dataset.cache == "ram" or (job.dataset.cache == "gpu" and not job.uses_cuda)


def cache_terms(job: Job, sizes: Sizes) -> list[Term]:
    cache = cache_size(job, sizes) if is_cached_per_rank(job) else None
    if cache is None:
        return []
    return [times(cache._replace(high=round(cache.high * PAGE_TABLES_HIGH)), job.launch.nproc, "rank")]


def parsing_terms(job: Job, sizes: Sizes) -> list[Term]:
    """What is held only while the cache is filled. A script may stream it, so none is certain."""
    terms = []
    if sizes.dataset and job.dataset.cache != "none":
        terms.append(Term.of(names.PARSING, "data", Range.around(sizes.dataset.parse_bytes, low=0)))
    if job.dataset.cache == "gpu" and job.uses_cuda and (cache := cache_size(job, sizes)):
        terms.append(cache._replace(low=0))  # on its way to the GPU
    return [times(term, 1 if job.dataset.cache == "shared" else job.launch.nproc, "rank") for term in terms]


def loader_terms(job: Job, sizes: Sizes, build: Build) -> list[Term]:
    terms = _batches(job, sizes)
    if not job.loader.num_workers:
        return terms
    is_forked = job.loader.start_method == "fork"
    worker = Term.of(names.WORKERS, "overhead", Range.around(build.forked_worker, low=0, high=WORKER_HIGH))
    terms.append(times(worker if is_forked else imported(names.WORKERS, build), _workers(job), "worker"))
    if is_cached_per_rank(job) and (cache := cache_size(job, sizes)):
        terms += _copied_on_read(job, sizes, cache) if is_forked else [_copied_to_workers(job, sizes, cache)]
    if job.origin("loader.start_method") == "guessed":
        return [term._replace(low=0) for term in terms]
    return terms


def _workers(job: Job) -> int:
    return job.launch.nproc * job.loader.num_workers


def _batches(job: Job, sizes: Sizes) -> list[Term]:
    batch, loader = batch_bytes(job, sizes), job.loader
    if batch is None:
        return []
    # A worker holds its samples until it has collated them. Without workers the rank holds the batch in use too.
    building = times(batch, job.launch.nproc * (loader.num_workers or 2), "copy", names.OPEN_BATCHES, "copies")
    terms = [building._replace(low=0, high=2 * building.high)]
    if loader.pin_memory and job.uses_cuda:
        # torch's pinned allocator rounds each block up to a power of two, and keeps it.
        block = Term(names.PINNED, 0, _power_of_two(batch.expected), 2 * batch.high, kind="data")
        blocks = job.launch.nproc * (loader.num_workers * loader.prefetch_factor + 2)
        terms.append(times(block, blocks, "block")._replace(low=job.launch.nproc * batch.low))
    return terms


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length() if size else 0


def _copied_to_workers(job: Job, sizes: Sizes, cache: Term) -> Term:
    """A worker that is not forked gets the dataset pickled, and the rank holds the pickle while it starts one."""
    copies = times(cache, _workers(job) + job.launch.nproc, "copy", names.WORKER_COPIES, "copies")
    # Unless the files show Python objects, it may be tensors, which are moved to /dev/shm and not copied.
    is_certain = not (holds_arrays(job, sizes) or job.dataset.sample_bytes)
    return copies._replace(low=_workers(job) * cache.low if is_certain else 0)


def _copied_on_read(job: Job, sizes: Sizes, cache: Term) -> list[Term]:
    """Reading a Python object writes its reference count, so a forked worker copies every page that it reads."""
    if holds_arrays(job, sizes):
        return []
    count, files = sample_count(job, sizes) or 1, sizes.dataset
    if files and not job.dataset.sample_bytes:
        touched = cache.expected * files.touched_bytes / files.ram_bytes
        most = min(cache.high, 2 * touched)
    else:  # a sample is at least one object, and at most nothing but small ones
        touched, most = min(cache.expected, count * PAGE_BYTES), cache.high
    epochs = job.train.epochs if job.loader.persistent_workers else 1  # other workers start afresh each epoch
    expected = touched * share_read(job, touched / count, epochs or 1)
    high = most * min(1, GROWTH_HIGH * share_read(job, most / count, epochs or inf))
    worker = Term(names.WORKER_GROWTH, 0, round(expected), round(max(expected, high)), kind="data")
    return [times(worker, _workers(job), "worker")]


def share_read(job: Job, sample_bytes: float, epochs: float) -> float:
    """The chance that a page holds some sample that the shuffle gives to one worker."""
    samples_on_page = 1 + PAGE_BYTES / max(sample_bytes, 1)
    return float(1 - (1 - 1 / (job.loader.num_workers * job.world_size)) ** (epochs * samples_on_page))
