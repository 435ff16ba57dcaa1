"""What the frameworks built on transformers' Trainer share."""

import re
from collections.abc import Callable
from typing import Any

from preflight.job.dialects import deepspeed, fsdp
from preflight.job.dialects.toolkit import references, unmodelled, words
from preflight.job.dialects.toolkit.draft import Changes, Draft, Table
from preflight.records.errors import InputError
from preflight.records.job import Job
from preflight.records.spec import Note

LOADER: Table = {
    "loader.num_workers": ("dataloader_num_workers", 0),
    "loader.prefetch_factor": ("dataloader_prefetch_factor", 2),
    "loader.pin_memory": ("dataloader_pin_memory", True),
    "loader.persistent_workers": ("dataloader_persistent_workers", False),
}
_ARGUMENTS: Table = {
    "train.batch_size": ("per_device_train_batch_size per_gpu_train_batch_size", 8),
    "train.grad_accum": ("gradient_accumulation_steps", 1),
    "train.compile": ("torch_compile", None),
    "train.output_dir": ("output_dir", None),
}
_OPTIMIZERS = {"adamw": "adamw_torch", "adamw_8bit": "adamw_bnb_8bit", "paged_adamw": "paged_adamw_32bit"}
_OPTIMIZERS |= {name: name for name in ("paged_adamw_8bit", "adafactor", "sgd")}
ATTENTION = {"sdpa": "sdpa", "eager": "eager", "flash": "flash_attention_2"}


def read_arguments(draft: Draft) -> None:
    draft.read_table({**_ARGUMENTS, **LOADER})
    read_run(draft, "num_train_epochs")
    read_optimizer(draft, "optim")
    draft.state_if_on("launch.device", "cpu", "use_cpu", "no_cuda")
    draft.read("launch.backend", "ddp_backend", convert=lambda name: name if name in ("nccl", "gloo") else None)


def read_run(draft: Draft, epochs: str) -> None:
    draft.read("train.epochs", epochs, convert=words.epochs)
    if (kept := draft.number("save_total_limit") or 0) > 0:
        draft.state("train.keep_checkpoints", kept, "save_total_limit")
    draft.spell_as("train.keep_checkpoints", "save_total_limit")
    draft.state_if_on("train.sync_each_batch", True, "accelerator_config.gradient_accumulation_kwargs.sync_each_batch")
    is_packed = re.search(r"aqlm|hqq|[23]bit", (draft.value("model.path") or "").lower()) or draft.switch("gptq")
    draft.leave_out(unmodelled.PACKED_BASE, is_packed)
    draft.cannot_change("model.load", "loader.start_method")


def read_optimizer(draft: Draft, name: str) -> None:
    """The default is fused or not by the version of torch, so it stays uncertain."""
    words.read_optimizer(draft, name)
    draft.assume("optimizer.name", "adamw")
    if draft.word(name) == "adamw_torch":
        draft.assume("optimizer.impl", "foreach")
    draft.spell_as("optimizer.name", name, _OPTIMIZERS)
    draft.spell(
        "optimizer.impl",
        lambda impl, job: {name: "adamw_torch_fused"} if (impl, job.optimizer.name) == ("fused", "adamw") else None,
    )


def attention(written: Any) -> str:
    """Flex attention, xformers and kernels from the Hub keep no scores either."""
    word = words.bare(written)
    return word if word in ("eager", "sdpa") else "flash" if "fl" in word or word.startswith("fa") else "sdpa"


def _full_shard(job: Job) -> Changes | None:
    return {"fsdp": "full_shard auto_wrap"}


def read_sharding(
    draft: Draft, to_fsdp: Callable[[Job], Changes | None] = _full_shard, config_is_enough: bool = False
) -> bool:
    """Reads `deepspeed` and `fsdp`; says whether FSDP is on. `to_fsdp` turns it on."""

    def engine(value: str, job: Job) -> Changes | None:
        if job.train.strategy == "fsdp":
            return to_fsdp(job) if job.train.offload == "none" else None
        return {"deepspeed": deepspeed.new_config(job)} if job.train.offload != "all" else None

    draft.spell("train.strategy", engine)
    draft.spell("train.offload", engine)
    if deepspeed.follow(draft, "deepspeed"):
        if draft.value("train.strategy") == "zero3":  # the model is built already partitioned
            draft.state("model.load", "direct", "deepspeed", "framework")
        return False
    options = draft.word("fsdp")
    has_config = draft.tree.is_section("fsdp_config")
    if options in ("", "false") and not (has_config and config_is_enough):
        return False
    draft.state("train.strategy", "ddp" if "no_shard" in options else "fsdp", "fsdp" if options else "fsdp_config")
    if "offload" in options:
        draft.state("train.offload", "all", "fsdp")
        draft.spell_choices(
            "train.offload", {"none": {"fsdp": [word for word in options.split() if word != "offload"]}}
        )
    fsdp.read_section(_fsdp_config(draft), options)
    return True


def _fsdp_config(draft: Draft) -> Draft:
    if path := draft.text("fsdp_config"):
        try:
            return draft.on(references.open_tree(path, draft.tree.file))
        except InputError as error:
            draft.notes.append(Note(f"{draft.tree.source('fsdp_config')}: {error}", "check the path"))
            draft.doubts.append("fsdp_config")
    return draft.on(draft.tree.section("fsdp_config"))


def upcast_when(draft: Draft, adds_copies: Callable[[Job], bool] = lambda job: job.train.strategy != "ddp") -> None:
    """FSDP and DeepSpeed give 16-bit weights an fp32 copy. Another file or a fix may be what turns them on."""

    def is_upcast(job: Job) -> bool:
        return job.model.method == "full" and job.train.autocast and adds_copies(job)

    def settle(job: Job, _: object) -> str:
        return job.train.precision.replace("-true", "-mixed") if is_upcast(job) else job.train.precision

    draft.revise("train.precision", settle)
    if spelling := draft.spellings.get("train.precision"):
        draft.spellings["train.precision"] = lambda value, job: (
            None if value.endswith("-true") and adds_copies(job) else spelling(value, job)
        )
