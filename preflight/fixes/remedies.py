"""The changes that can make a job smaller, least invasive first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import isqrt
from typing import Any, NamedTuple

from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.units import plural
from preflight.records.versions import release

MOST_STEPS = 4096  # rungs of one ladder; the search bisects them
SHORTEST_SEQUENCE = 256


class Remedy(NamedTuple):
    text: str  # `launch 4 ranks`
    changes: Mapping[str, Any]
    changes_results: bool = False


Ladder = Sequence[Remedy]  # ever larger steps of one kind; the first that fits is offered
Remedies = Callable[[Job, Machine], Iterator[Ladder]]


def host_remedies(job: Job, machine: Machine) -> Iterator[Ladder]:
    if job.model.load == "copy":
        yield [Remedy("map the weights file: safetensors, or mmap=True", {"model.load": "mmap"})]
    if job.uses_cuda and job.launch.nproc > 1 and job.model.load in ("copy", "mmap"):
        yield [Remedy("load the weights on rank 0 only", {"model.load": "rank0"})]
    if job.dataset.cache == "ram" and job.launch.nproc > 1:
        yield [Remedy("share one cache between the ranks, in /dev/shm", {"dataset.cache": "shared"})]
    if job.loader.start_method != "fork" and machine.platform in ("linux", None):
        yield [Remedy("fork the workers, so that they share the rank's memory", {"loader.start_method": "fork"})]
    yield from _loader_moves(job)
    if job.dataset.cache in ("ram", "shared"):
        yield [Remedy("read the dataset from disk, with no cache", {"dataset.cache": "none"})]
    if job.uses_cuda and job.model.load != "direct":
        yield [Remedy("load the weights straight to the GPU", {"model.load": "direct"})]
    if job.train.offload != "none":
        yield [Remedy("offload nothing", {"train.offload": "none"})]
    yield _smaller_batches(job)
    yield _fewer_ranks(job)
    if not job.uses_cuda or any(gpu.unified for gpu in machine.visible_gpus or ()):
        yield from _step_moves(job)
    yield from _adapter_moves(job)


def shm_remedies(job: Job, machine: Machine) -> Iterator[Ladder]:
    yield from _loader_moves(job)
    if job.dataset.cache == "shared":
        yield [Remedy("keep a cache per rank", {"dataset.cache": "ram"})]
        yield [Remedy("read the dataset from disk, with no cache", {"dataset.cache": "none"})]
    yield _smaller_batches(job)


def gpu_remedies(job: Job, machine: Machine) -> Iterator[Ladder]:
    train, gpus = job.train, machine.visible_gpus or ()
    if job.optimizer.impl == "foreach" and job.optimizer.name in ("adam", "adamw", "sgd"):
        yield [Remedy("use the fused optimizer (fused=True)", {"optimizer.impl": "fused"})]
    yield _smaller_batches(job)
    yield from _step_moves(job)
    if job.dataset.cache == "gpu":
        yield [Remedy("cache the dataset in RAM, not on the GPU", {"dataset.cache": "ram"})]
    if job.world_size > 1 and train.strategy not in ("fsdp", "zero3"):
        later = {"ddp": ["fsdp"], "zero1": ["zero2", "zero3"], "zero2": ["zero3"]}[train.strategy]
        yield [Remedy(f"shard the model with {name}", {"train.strategy": name}) for name in later]
    if len(gpus) > job.launch.nproc and train.strategy != "ddp":
        yield [Remedy(f"shard over all {len(gpus)} GPUs", {"launch.nproc": len(gpus)}, changes_results=True)]
    if job.optimizer.name in ("adam", "adamw"):
        yield [Remedy("use an 8-bit optimizer", {"optimizer.name": "adamw_8bit"}, changes_results=True)]
    if train.offload == "none":
        engine = {"train.strategy": "zero2"} if train.strategy == "ddp" else {}
        text = "offload the optimizer to RAM" + (" with ZeRO-2" if engine else "") + ", which is slower"
        yield [Remedy(text, {**engine, "train.offload": "optimizer"})]
    if train.precision in ("fp32", "bf16-mixed", "fp16-mixed"):
        has_bf16 = all(release(gpu.capability or "8") >= (8,) for gpu in gpus)
        precisions = ["bf16-mixed", "bf16-true"] if has_bf16 else ["fp16-mixed"]
        leaner = precisions if train.precision == "fp32" else precisions[1:]
        yield [Remedy(f"train in {name}", {"train.precision": name}, changes_results=True) for name in leaner]
    yield from _adapter_moves(job)
    lengths = [train.seq_len >> halvings for halvings in range(1, 12)] if train.seq_len else []
    yield [
        Remedy(f"cut sequences to {length} tokens", {"train.seq_len": length}, changes_results=True)
        for length in lengths
        if length >= SHORTEST_SEQUENCE
    ]


def _step_moves(job: Job) -> Iterator[Ladder]:
    if job.train.attention == "eager":
        yield [Remedy("use SDPA attention", {"train.attention": "sdpa"})]
    if job.train.activation_checkpointing is not True:
        yield [Remedy("checkpoint the activations", {"train.activation_checkpointing": True})]
    if job.train.loss == "plain" and job.uses_cuda:
        yield [Remedy("compute the loss in chunks", {"train.loss": "chunked"})]
        yield [Remedy("use a fused loss, such as Liger's", {"train.loss": "fused"})]


def _adapter_moves(job: Job) -> Iterator[Ladder]:
    methods = {"full": ["lora", "qlora"], "lora": ["qlora"], "qlora": []}[job.model.method]
    if job.model.trainable_params is None:
        usable = [name for name in methods if job.uses_cuda or name == "lora"]
        yield [Remedy(f"train adapters with {name}", {"model.method": name}, changes_results=True) for name in usable]


def _loader_moves(job: Job) -> Iterator[Ladder]:
    workers = range(min(job.loader.num_workers - 1, MOST_STEPS), -1, -1)
    yield [Remedy(f"use {plural(count, 'worker')} per rank", {"loader.num_workers": count}) for count in workers]
    if job.loader.num_workers and job.loader.prefetch_factor > 1:
        yield [Remedy("prefetch 1 batch per worker", {"loader.prefetch_factor": 1})]


def _smaller_batches(job: Job) -> Ladder:
    """Only sizes that divide the samples of an optimizer step, so that the global batch stays as it is."""
    batch = job.train.batch_size or 1
    samples = batch * job.train.grad_accum
    small = [size for size in range(1, min(isqrt(samples), MOST_STEPS) + 1) if samples % size == 0]
    sizes = sorted({size for one in small for size in (one, samples // one) if size < batch}, reverse=True)
    return [
        Remedy(
            f"use batch size {size} and accumulate {samples // size} steps",
            {"train.batch_size": size, "train.grad_accum": samples // size},
        )
        for size in sizes
        if samples // size < 2**31
    ]


def _fewer_ranks(job: Job) -> Ladder:
    counts = range(min(job.launch.nproc - 1, MOST_STEPS), 0, -1)
    return [
        Remedy(f"launch {plural(count, 'rank')}", {"launch.nproc": count}, changes_results=True) for count in counts
    ]
