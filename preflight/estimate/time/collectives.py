"""The collectives that a way of sharding implies, where no run has shown them."""

from preflight.records.job import Job
from preflight.records.observations import Collectives

BUCKET_BYTES = 200e6  # about what FSDP and DeepSpeed send at a time


def implied_collectives(job: Job, weights: float, gradients: float) -> tuple[Collectives, ...]:
    """Return those of one step, for a rank that computes with this many bytes of weights and of gradients."""
    ranks, train = job.parallelism, job.train
    replicas, passes = ranks.data * ranks.context, train.grad_accum
    if train.strategy == "ddp":
        return (_sent("backward", "all-reduce", replicas, gradients),)
    between_copies = _sent("backward", "all-reduce", replicas // ranks.shard, gradients / ranks.shard)
    scattered = _sent("backward", "gather", ranks.shard, gradients * (1 if train.strategy == "zero1" else passes))
    if train.strategy in ("zero1", "zero2"):
        return (between_copies, scattered, _sent("optimizer", "gather", ranks.shard, gradients))
    gathered = _sent("forward", "gather", ranks.shard, weights * passes)
    if not train.reshard:
        return (between_copies, scattered, gathered)
    return (between_copies, scattered, gathered, gathered._replace(phase="backward"))


def _sent(phase: str, kind: str, ranks: int, size: float) -> Collectives:
    return Collectives(phase, kind, ranks, 1 + int(size / BUCKET_BYTES), round(size))
