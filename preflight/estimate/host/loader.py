"""What the dataset and the DataLoaders hold in private RAM."""

from math import inf

from preflight.estimate import data, names
from preflight.estimate.host.processes import Build, imported
from preflight.estimate.terms import times, uncertain
from preflight.records.estimate import Range, Term
from preflight.records.job import Job
from preflight.records.sizes import Sizes
from preflight.records.units import PAGE_BYTES

PAGE_TABLES = Range(1, 1, 1.02)  # measured: page tables add up to 2%
GROWTH_HIGH = 1.6  # the formula was at worst 28% too low, with 12 workers
FORKED_WORKER = Range(0, 1, 4)  # a full garbage collection after the fork copies the modules' objects: 50 MiB, measured


def is_cached_per_rank(job: Job) -> bool:
    """Say whether each rank holds its own copy of the dataset in RAM."""
    return job.dataset.cache == "ram" or (job.dataset.cache == "gpu" and not job.uses_cuda)


def cache_terms(job: Job, sizes: Sizes) -> list[Term]:
    """Return the ranks' copies of the dataset."""
    cache = data.cache_size(job, sizes) if is_cached_per_rank(job) else None
    if cache is None:
        return []
    return [times(cache.resized(cache.size * PAGE_TABLES), job.launch.nproc, "rank")]


def parsing_terms(job: Job, sizes: Sizes) -> list[Term]:
    """Return what is held only while the cache is filled. A script may stream it, so none is certain."""
    terms = []
    if sizes.dataset and job.dataset.cache != "none":
        terms.append(Term.of(names.PARSING, "data", Range.around(sizes.dataset.parse_bytes, low=0)))
    if job.dataset.cache == "gpu" and job.uses_cuda and (cache := data.cache_size(job, sizes)):
        terms.append(uncertain(cache))  # on its way to the GPU
    return [times(term, 1 if job.dataset.cache == "shared" else job.launch.nproc, "rank") for term in terms]


def loader_terms(job: Job, sizes: Sizes, build: Build) -> list[Term]:
    """Return the workers, what they copy of the cache, and the batches outside /dev/shm."""
    if typical := data.with_typical_workers(job):
        return _batches(job, sizes) + data.if_it_has_workers(_worker_terms(typical, sizes, build))
    return _batches(job, sizes) + _worker_terms(job, sizes, build)


def share_read(job: Job, sample_bytes: float, epochs: float) -> float:
    """Return the chance that a page holds some sample that the shuffle gives to one worker."""
    samples_on_page = 1 + PAGE_BYTES / max(sample_bytes, 1)
    return float(1 - (1 - 1 / (job.loader.num_workers * job.world_size)) ** (epochs * samples_on_page))


def _worker_terms(job: Job, sizes: Sizes, build: Build) -> list[Term]:
    if not job.loader.num_workers:
        return []
    cache = data.cache_size(job, sizes) if is_cached_per_rank(job) else None
    if job.loader.start_method == "fork":
        worker = Term.of(names.WORKERS, "overhead", FORKED_WORKER * build.forked_worker)
        copies = _copied_on_read(job, sizes, cache) if cache else []
    else:
        worker = imported(names.WORKERS, build)
        copies = [_copied_to_workers(job, sizes, cache)] if cache else []
    return [times(worker, _workers(job), "worker"), *copies]


def _workers(job: Job) -> int:
    return job.launch.nproc * job.loader.num_workers


def _batches(job: Job, sizes: Sizes) -> list[Term]:
    batch, loader, ranks = data.batch_bytes(job, sizes), job.loader, job.launch.nproc
    if batch is None:
        return []
    # A worker holds its samples until it has collated them. Without workers the rank holds the batch in use too.
    building = batch.resized(batch.size * Range(0, 1, 2))
    terms = [times(building, ranks * (loader.num_workers or 2), "copy", names.OPEN_BATCHES, "copies")]
    if loader.pin_memory and job.uses_cuda:
        # torch's pinned allocator rounds each block up to a power of two, and keeps it.
        block = Term.of(names.PINNED, "data", Range(0, _power_of_two(batch.expected), 2 * batch.high))
        blocks = times(block, ranks * (loader.num_workers * loader.prefetch_factor + 2), "block")
        terms.append(blocks._replace(low=ranks * batch.low))
    return terms


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length() if size else 0


def _copied_to_workers(job: Job, sizes: Sizes, cache: Term) -> Term:
    """A worker that is not forked gets the dataset pickled, and the rank holds the pickle while it starts one."""
    copies = times(cache, _workers(job) + job.launch.nproc, "copy", names.WORKER_COPIES, "copies")
    # Unless the files show Python objects, it may be tensors, which are moved to /dev/shm and not copied.
    if data.holds_arrays(job, sizes) or job.dataset.sample_bytes:
        return uncertain(copies)
    return copies._replace(low=_workers(job) * cache.low)


def _copied_on_read(job: Job, sizes: Sizes, cache: Term) -> list[Term]:
    """Reading a Python object writes its reference count, so a forked worker copies every page that it reads."""
    if data.holds_arrays(job, sizes):
        return []
    count, files = data.sample_count(job, sizes) or 1, sizes.dataset
    if files and not job.dataset.sample_bytes:
        touched = cache.expected * files.touched_bytes / files.ram_bytes
        most = min(cache.high, 2 * touched)
    else:  # a sample is at least one object, and at most nothing but small ones
        touched, most = min(cache.expected, count * PAGE_BYTES), cache.high
    epochs = job.train.epochs if job.loader.persistent_workers else 1  # other workers start afresh each epoch
    expected = touched * share_read(job, touched / count, epochs or 1)
    high = most * min(1, GROWTH_HIGH * share_read(job, most / count, epochs or inf))
    worker = Term.of(names.WORKER_GROWTH, "data", Range(0, expected, max(expected, high)))
    return [times(worker, _workers(job), "worker")]
