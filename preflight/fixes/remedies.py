"""The changes that can make a job smaller, least invasive first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from math import isqrt
from typing import Any, NamedTuple

from preflight.fixes.writing import has_setting
from preflight.records.capacity import MemoryKind
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.units import plural
from preflight.records.versions import release

MOST_STEPS = 4096  # of one kind; the search bisects them
SHORTEST_SEQUENCE = 256
LONG_SEQUENCE = 8192


class Cost(IntEnum):
    """What a user gives up for a remedy."""

    NONE = 0  # or a little speed, as everyone does
    SPEED = 1
    RESULTS = 2


class Remedy(NamedTuple):
    """One change of job keys."""

    text: str  # `launch 4 ranks`
    changes: Mapping[str, Any]
    cost: Cost = Cost.NONE
    label: str = ""  # a word or two for a table, where `text` is too long
    note: str = ""  # what else it changes


Steps = Sequence[Remedy]  # ever larger changes of one kind; the first that is enough is offered


def _for_host(job: Job, machine: Machine) -> Iterator[Steps]:
    if job.model.load == "copy":
        yield [Remedy("map the weights file: safetensors, or mmap=True", {"model.load": "mmap"})]
    if job.uses_cuda and job.launch.nproc > 1 and job.model.load in ("copy", "mmap"):
        yield [Remedy("load the weights on rank 0 only", {"model.load": "rank0"})]
    if job.dataset.cache == "ram" and job.launch.nproc > 1:
        yield [Remedy("share one cache between the ranks, in /dev/shm", {"dataset.cache": "shared"})]
    if job.loader.start_method != "fork" and machine.platform in ("linux", None):
        yield [Remedy("fork the workers, so that they share the rank's memory", {"loader.start_method": "fork"})]
    yield from _smaller_loaders(job)
    if job.dataset.cache in ("ram", "shared"):
        yield [Remedy("read the dataset from disk, with no cache", {"dataset.cache": "none"})]
    if job.uses_cuda and job.model.load != "direct":
        yield [Remedy("load the weights straight to the GPU", {"model.load": "direct"})]
    if job.train.save == "gathered":
        yield [Remedy("save a sharded checkpoint", {"train.save": "sharded"})]
    if job.train.offload != "none":
        yield [Remedy("offload nothing", {"train.offload": "none"}, Cost.SPEED)]
    yield _smaller_batches(job)
    yield _fewer_ranks(job)
    if not job.uses_cuda or any(gpu.unified for gpu in machine.visible_gpus or ()):
        yield from _leaner_steps(job)
    yield _adapters(job)


def _for_shm(job: Job, machine: Machine) -> Iterator[Steps]:
    yield from _smaller_loaders(job)
    if job.dataset.cache == "shared":
        yield [Remedy("keep a cache per rank", {"dataset.cache": "ram"})]
        yield [Remedy("read the dataset from disk, with no cache", {"dataset.cache": "none"})]
    yield _smaller_batches(job)


def _for_gpu(job: Job, machine: Machine) -> Iterator[Steps]:
    if job.model.whole_on_gpu:
        text = "shard the model before it is moved to the GPU"
        yield [Remedy(text, {"model.whole_on_gpu": False}, label="shard, then move")]
    yield _smaller_evaluation_batches(job)
    if job.train.eval_keeps_logits:
        yield [
            Remedy(
                "move the logits of evaluation to RAM after each step",
                {"train.eval_keeps_logits": False},
                label="evaluation logits in RAM",
            )
        ]
    if job.optimizer.impl == "foreach" and job.optimizer.name in ("adam", "adamw", "sgd"):
        yield [Remedy("use the fused optimizer (fused=True)", {"optimizer.impl": "fused"}, label="fused optimizer")]
    yield _smaller_batches(job)
    yield from _leaner_steps(job)
    if job.dataset.cache == "gpu":
        yield [Remedy("cache the dataset in RAM, not on the GPU", {"dataset.cache": "ram"})]
    if job.generation.engine == "vllm" and not job.generation.sleeps:
        yield [Remedy("let vLLM sleep while the model trains", {"generation.sleeps": True}, label="vLLM sleeps")]
    yield from _sharding(job)
    if job.parallelism.shard > 1 and job.train.strategy in ("ddp", "fsdp") and not job.train.sync_each_batch:
        text = "have FSDP shard gradients while it accumulates (no `no_sync`)"
        yield [Remedy(text, {"train.sync_each_batch": True}, label="no no_sync")]
    if (job.train.seq_len or 0) >= LONG_SEQUENCE:
        yield _split_sequences(job)
        yield _offloaded_activations(job)
    if job.optimizer.name in ("adam", "adamw"):
        yield [Remedy("use an 8-bit optimizer", {"optimizer.name": "adamw_8bit"}, Cost.RESULTS)]
    yield _offloading(job)
    yield _lower_precisions(job, machine)
    yield _adapters(job)
    yield _shorter_sequences(job)


REMEDIES: dict[MemoryKind, Callable[[Job, Machine], Iterator[Steps]]] = {
    "host": _for_host,
    "shm": _for_shm,
    "gpu": _for_gpu,
}


def _sharding(job: Job) -> Iterator[Steps]:
    """ZeRO-2 moves less between the GPUs than FSDP, but is offered first only where a config can switch it on."""
    strategy = job.train.strategy
    if job.parallelism.shard == 1 or strategy in ("fsdp", "zero3"):
        return
    names = {"ddp": ["fsdp"], "zero1": ["zero2", "zero3"], "zero2": ["zero3"]}[strategy]
    spelling = job.spellings.get("train.strategy")
    if strategy == "ddp" and spelling and spelling("zero2", job):
        names = ["zero2", "zero3", "fsdp"]
    titles = {"zero2": "the optimizer and gradients with ZeRO-2", "zero3": "the model with ZeRO-3"}
    for name in names:
        yield [Remedy(f"shard {titles.get(name, 'the model with fsdp')}", {"train.strategy": name}, label=name)]


def _offloading(job: Job) -> Steps:
    if job.train.offload != "none":
        return []
    if job.train.strategy != "ddp":
        return [Remedy("offload the optimizer to RAM, which is slower", {"train.offload": "optimizer"}, Cost.SPEED)]
    changes = {"train.strategy": "zero2", "train.offload": "optimizer"}
    return [Remedy("offload the optimizer to RAM with ZeRO-2, which is slower", changes, Cost.SPEED)]


def _split_sequences(job: Job) -> Steps:
    """Ranks that share a sequence read one batch between them, so more steps are accumulated."""
    if not has_setting(job, "train.context_parallel"):
        return []
    steps, factor = [], 2
    while job.parallelism.data % factor == 0:
        ranks = job.train.context_parallel * factor
        changes = {"train.context_parallel": ranks, "train.grad_accum": job.train.grad_accum * factor}
        steps.append(
            Remedy(f"split each sequence over {ranks} ranks", changes, Cost.SPEED, f"context parallel {ranks}")
        )
        factor *= 2
    return steps


def _offloaded_activations(job: Job) -> Steps:
    """Frameworks offload the inputs that checkpointing keeps."""
    if job.train.activation_offload or not has_setting(job, "train.activation_offload"):
        return []
    changes = {"train.activation_offload": True}
    if job.train.activation_checkpointing is not True:
        changes["train.activation_checkpointing"] = True
    return [Remedy("offload checkpointed activations to RAM", changes, Cost.SPEED, "activation offload")]


def _lower_precisions(job: Job, machine: Machine) -> Steps:
    if job.train.precision.endswith("-true"):
        return []
    has_bf16 = all(release(gpu.capability or "8") >= (8,) for gpu in machine.visible_gpus or ())
    names = ["bf16-mixed", "bf16-true"] if has_bf16 else ["fp16-mixed"]
    if job.train.precision != "fp32":
        names = names[1:]
    return [Remedy(f"train in {name}", {"train.precision": name}, Cost.RESULTS) for name in names]


def _shorter_sequences(job: Job) -> Steps:
    steps = []
    length = (job.train.seq_len or 0) // 2
    while length >= SHORTEST_SEQUENCE:
        steps.append(Remedy(f"cut sequences to {length} tokens", {"train.seq_len": length}, Cost.RESULTS))
        length //= 2
    return steps


def _leaner_steps(job: Job) -> Iterator[Steps]:
    if job.train.attention == "eager":
        yield [Remedy("use SDPA attention", {"train.attention": "sdpa"}, label="SDPA")]
    if job.train.activation_checkpointing is not True:
        yield [
            Remedy("turn on activation checkpointing", {"train.activation_checkpointing": True}, label="checkpointing")
        ]
    if job.train.loss == "plain" and job.uses_cuda:
        yield [Remedy("compute the loss in chunks", {"train.loss": "chunked"}, label="chunked loss")]
        yield [Remedy("use a fused loss, such as Liger's", {"train.loss": "fused"}, label="fused loss")]


def _adapters(job: Job) -> Steps:
    if job.model.trainable_params is not None or job.optimizer.low_rank:  # GaLore excludes adapters
        return []
    methods = {"full": ["lora", "qlora"], "lora": ["qlora"], "qlora": []}[job.model.method]
    usable = [name for name in methods if job.uses_cuda or name == "lora"]
    return [Remedy(f"train adapters with {name}", {"model.method": name}, Cost.RESULTS) for name in usable]


def _smaller_loaders(job: Job) -> Iterator[Steps]:
    workers = range(min(job.loader.num_workers - 1, MOST_STEPS), -1, -1)
    yield [Remedy(f"use {plural(count, 'worker')} per rank", {"loader.num_workers": count}) for count in workers]
    if job.loader.num_workers and job.loader.prefetch_factor > 1:
        yield [Remedy("prefetch 1 batch per worker", {"loader.prefetch_factor": 1})]


def _smaller_evaluation_batches(job: Job) -> Steps:
    steps = []
    size = (job.train.eval_batch_size or 0) // 2
    while size:
        steps.append(
            Remedy(f"evaluate at batch size {size}", {"train.eval_batch_size": size}, label=f"evaluation batch {size}")
        )
        size //= 2
    return steps


def _smaller_batches(job: Job) -> Steps:
    """Only sizes that divide the samples of an optimizer step, so that the global batch stays as it is."""
    batch = job.train.batch_size or 1
    if not has_setting(job, "train.grad_accum"):
        return _batches_without_accumulation(batch)
    samples = batch * job.train.grad_accum
    sizes = set()
    for divisor in range(1, min(isqrt(samples), MOST_STEPS) + 1):
        if samples % divisor == 0:
            sizes |= {divisor, samples // divisor}
    steps = []
    for size in sorted(sizes, reverse=True):
        accumulated = samples // size
        if size < batch and accumulated < 2**31:
            changes = {"train.batch_size": size, "train.grad_accum": accumulated}
            steps.append(
                Remedy(
                    f"use batch size {size} and accumulate {accumulated} steps",
                    changes,
                    label=f"batch {size} × {accumulated} steps",
                )
            )
    return steps


def _batches_without_accumulation(batch: int) -> Steps:
    """The sizes that people use: 1, 2, 3, 4, 6, 8, 12 and so on."""
    sizes = sorted((odd << power for odd in (1, 3) for power in range(batch.bit_length())), reverse=True)
    return [
        Remedy(
            f"use batch size {size}", {"train.batch_size": size}, label=f"batch {size}", note="a smaller global batch"
        )
        for size in sizes
        if size < batch
    ]


def _fewer_ranks(job: Job) -> Steps:
    counts = range(min(job.launch.nproc - 1, MOST_STEPS), 0, -1)
    return [Remedy(f"launch {plural(count, 'rank')}", {"launch.nproc": count}, Cost.RESULTS) for count in counts]
