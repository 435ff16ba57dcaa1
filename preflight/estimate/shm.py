"""What a node's ranks keep in /dev/shm."""

from preflight.estimate import names
from preflight.estimate.data import batch_bytes, batched_sample, cache_gaps, cache_size, holds_arrays, sample_count
from preflight.estimate.terms import possible, times
from preflight.records.estimate import Estimate, Gap, Term
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes
from preflight.records.units import MiB, plural, size_text
from preflight.records.versions import release

# NCCL's pool of proxy operations, one per rank: the sizes of its struct in 2.18 and in 2.27.
OLD_POOL_BYTES = 4 * MiB
NEW_POOL_BYTES = round(31.5 * MiB)
# Without peer-to-peer, NCCL's `transport/shm.cc` takes this much for each channel of each connection.
CONNECTION_BYTES = 9_637_888
USUAL_CONNECTIONS = 2  # per rank: a ring on the fewest channels
MOST_CONNECTIONS = 8  # per rank: a ring and a tree on more channels; the topology decides
# A batch of unknown size only matters where a large one would not fit. This is 445 ImageNet crops in float32.
LARGE_BATCH_BYTES = 256 * MiB

UNSIZED_BATCHES = Gap("the loader's batches", "set train.batch_size, loader.sample_shape and loader.dtype")


def estimate_shm(job: Job, sizes: Sizes, machine: Machine) -> Estimate:
    gaps = cache_gaps(job, sizes) if job.dataset.cache == "shared" else []
    uncounted = []
    if job.loader.num_workers and not (job.train.batch_size and batched_sample(job, sizes)):
        if machine.shm.size is not None and machine.shm.size < job.launch.nproc * _queue(job) * LARGE_BATCH_BYTES:
            gaps.append(UNSIZED_BATCHES)
        else:
            uncounted.append(UNSIZED_BATCHES.what)
    terms = [*shm_terms(job, sizes, machine), *_sent_tensors(job, sizes)]
    return Estimate.peak({names.TRAINING: terms}, gaps, uncounted)


def shm_terms(job: Job, sizes: Sizes, machine: Machine) -> list[Term]:
    """These are RAM too, and count against a memory limit."""
    cache = cache_size(job, sizes) if job.dataset.cache == "shared" else None
    return [term for term in (cache, _queued_batches(job, sizes), _nccl_buffers(job, machine)) if term]


def _queue(job: Job) -> int:
    """The batches that a rank's workers have ready, and the one in use."""
    return job.loader.num_workers * job.loader.prefetch_factor + 1


def _queued_batches(job: Job, sizes: Sizes) -> Term | None:
    batch = batch_bytes(job, sizes)
    if not job.loader.num_workers or batch is None:
        return None
    ranks, queue = job.launch.nproc, _queue(job)
    # The pinning thread empties the queue as it fills, but each worker still builds its batch in /dev/shm.
    least = job.loader.num_workers if job.loader.pin_memory and job.uses_cuda else queue
    low = ranks * least * batch.low
    if samples := sample_count(job, sizes):  # a short epoch never fills the queue
        low = min(low, samples // job.launch.nnodes * batch.low // (job.train.batch_size or 1))
    formula = f"{plural(queue, 'batch', 'batches')} × {size_text(batch.expected)}"
    formula = f"{ranks} ranks × {formula}" if ranks > 1 else formula
    # A worker may start its next batch before the last one is freed: 3 of 6 runs died without room for it.
    return Term(
        names.QUEUED_BATCHES,
        low,
        ranks * queue * batch.expected,
        ranks * (queue + 1) * batch.high,
        formula,
        kind="data",
    )


def _sent_tensors(job: Job, sizes: Sizes) -> list[Term]:
    """A worker that is not forked gets a cache of tensors through /dev/shm; one of NumPy arrays is copied instead."""
    is_sent = job.dataset.cache == "ram" and job.loader.num_workers and job.loader.start_method != "fork"
    cache = cache_size(job, sizes) if is_sent and holds_arrays(job, sizes) else None
    return [possible(times(cache, job.launch.nproc, "rank", names.SENT_TENSORS))] if cache else []


def _nccl_buffers(job: Job, machine: Machine) -> Term | None:
    if not job.uses_nccl:
        return None
    version, env = release(machine.torch.nccl)[:2], machine.env or {}
    no_p2p, no_shm = (env.get(name, "").strip() == "1" for name in ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"))
    is_eager = "0" in (env.get("NCCL_RUNTIME_CONNECT"), env.get("NCCL_CUMEM_ENABLE"))
    # From 2.22 the pool is made only for a connection that goes over the network.
    has_pool = () < version < (2, 22) or job.launch.nnodes > 1 or (no_p2p and no_shm) or is_eager
    least = NEW_POOL_BYTES if version >= (2, 27) else OLD_POOL_BYTES
    most = OLD_POOL_BYTES if () < version <= (2, 18) else NEW_POOL_BYTES
    low = expected = least if has_pool else 0
    if job.launch.nproc > 1 and not no_shm:
        most += MOST_CONNECTIONS * CONNECTION_BYTES
        if no_p2p and () < version < (2, 24):  # later ones put these buffers elsewhere where they can
            low, expected = low + CONNECTION_BYTES, expected + USUAL_CONNECTIONS * CONNECTION_BYTES
    return times(Term(names.NCCL_BUFFERS, low, expected, most, kind="overhead"), job.launch.nproc, "rank")
