"""What a node's ranks keep in /dev/shm."""

from preflight.estimate import data, names
from preflight.estimate.terms import possible, times
from preflight.records.estimate import Estimate, Gap, Range, Term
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
# Per rank. A ring on the fewest channels has two; a ring and a tree on more have eight. The topology decides.
CONNECTIONS = Range(1, 2, 8)
# A batch of unknown size only matters where a large one would not fit. This is 445 ImageNet crops in float32.
LARGE_BATCH_BYTES = 256 * MiB

UNSIZED_BATCHES = Gap("the loader's batches", "set train.batch_size, loader.sample_shape and loader.dtype")


def estimate_shm(job: Job, sizes: Sizes, machine: Machine) -> Estimate:
    """Estimate the most that a node holds in /dev/shm."""
    gaps = data.cache_gaps(job, sizes) if job.dataset.cache == "shared" else []
    typical, uncounted = data.with_typical_workers(job), []
    loading = typical or job
    if loading.loader.num_workers and not (job.train.batch_size and data.batched_sample(job, sizes)):
        unknown = data.UNKNOWN_WORKERS if typical else UNSIZED_BATCHES
        if machine.shm.size is not None and machine.shm.size < job.launch.nproc * _queue(loading) * LARGE_BATCH_BYTES:
            gaps.append(unknown)
        else:
            uncounted.append(unknown.what)
    elif not typical and job.origin("loader.num_workers") == "default":
        uncounted.append(data.UNKNOWN_WORKERS.what)
    terms = [*shm_terms(job, sizes, machine), *_sent_tensors(loading, sizes)]
    return Estimate.peak({names.TRAINING: terms}, gaps, uncounted)


def shm_terms(job: Job, sizes: Sizes, machine: Machine) -> list[Term]:
    """Return what lasts through training. It is RAM too, and counts against a memory limit."""
    cache = data.cache_size(job, sizes) if job.dataset.cache == "shared" else None
    typical = data.with_typical_workers(job)
    queued = data.if_it_has_workers(_queued_batches(typical, sizes)) if typical else _queued_batches(job, sizes)
    return [*filter(None, [cache]), *queued, *_nccl_buffers(job, machine)]


def _queue(job: Job) -> int:
    """The batches that a rank's workers have ready, and the one in use."""
    return job.loader.num_workers * job.loader.prefetch_factor + 1


def _queued_batches(job: Job, sizes: Sizes) -> list[Term]:
    batch = data.batch_bytes(job, sizes)
    if not job.loader.num_workers or batch is None:
        return []
    ranks, queue = job.launch.nproc, _queue(job)
    # A loader that is slower than the step never fills its queue, so only the batch in use is certain. A worker may
    # start its next batch before the last one is freed: 3 of 6 runs died without room for it.
    size = batch.size * Range(1, queue, queue + 1) * ranks
    if job.train.eval_batch_size:  # an evaluation within an epoch fills its own queue while this one stays full
        size += Range.up_to(batch.high * queue * ranks * job.train.eval_batch_size / (job.train.batch_size or 1))
    if samples := data.sample_count(job, sizes):  # the dataset may be smaller than a batch
        whole = samples // job.launch.nnodes * batch.low // (job.train.batch_size or 1)
        size = Range(min(size.low, whole), size.expected, size.high)
    formula = f"{plural(queue, 'batch', 'batches')} × {size_text(batch.expected)}"
    if ranks > 1:
        formula = f"{ranks} ranks × {formula}"
    return [Term.of(names.QUEUED_BATCHES, "data", size, formula)]


def _sent_tensors(job: Job, sizes: Sizes) -> list[Term]:
    """A worker that is not forked gets a cache of tensors through /dev/shm; one of NumPy arrays is copied instead."""
    is_sent = job.dataset.cache == "ram" and job.loader.num_workers and job.loader.start_method != "fork"
    cache = data.cache_size(job, sizes) if is_sent and data.holds_arrays(job, sizes) else None
    return [possible(times(cache, job.launch.nproc, "rank", names.SENT_TENSORS))] if cache else []


def _nccl_buffers(job: Job, machine: Machine) -> list[Term]:
    if not job.uses_nccl:
        return []
    version, env, ranks = release(machine.torch.nccl)[:2], machine.env or {}, job.launch.nproc
    no_p2p, no_shm = (env.get(name, "").strip() == "1" for name in ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"))
    is_eager = "0" in (env.get("NCCL_RUNTIME_CONNECT"), env.get("NCCL_CUMEM_ENABLE"))
    # From 2.22 only a rank that connects over the network makes a pool. Between nodes that may be a single one.
    pools = Range.up_to(ranks)
    if () < version < (2, 22) or (no_p2p and no_shm) or is_eager:
        pools = Range.exact(ranks)
    elif job.launch.nnodes > 1:
        pools = Range(1, ranks, ranks)
    least = NEW_POOL_BYTES if version >= (2, 27) else OLD_POOL_BYTES
    most = OLD_POOL_BYTES if () < version <= (2, 18) else NEW_POOL_BYTES
    size = pools * Range(least, least, most)
    if ranks > 1 and not no_shm:
        is_used = no_p2p and () < version < (2, 24)  # later ones put these buffers elsewhere where they can
        size += (CONNECTIONS if is_used else Range.up_to(CONNECTIONS.high)) * CONNECTION_BYTES * ranks
    formula = f"{plural(ranks, 'rank')} × {size_text(size.expected / ranks)}"
    return [Term.of(names.NCCL_BUFFERS, "overhead", size, formula)]
