"""litgpt's configs for fine-tuning and pretraining."""

import os

from preflight.job.dialects import guessing
from preflight.job.dialects.toolkit import references, unmodelled, words
from preflight.job.dialects.toolkit.draft import Draft, Table
from preflight.records.job import Job

_KEYS: Table = {
    "train.batch_size": ("train.micro_batch_size", 1),
    "train.global_batch_size": ("train.global_batch_size", None),
    "train.seq_len": ("train.max_seq_length model_config.block_size", None),
    "train.epochs": ("train.epochs", None),
    "train.output_dir": ("out_dir", None),
    "launch.nnodes": ("num_nodes", None),
}
_LORA: Table = {"model.lora_rank": ("lora_r", 8), "model.lora_dropout": ("lora_dropout", 0.05)}
_TARGETS = {  # its switch: the default, and the layers
    "lora_query": (True, "q_proj"),
    "lora_key": (False, "k_proj"),
    "lora_value": (True, "v_proj"),
    "lora_projection": (False, "o_proj"),
    "lora_mlp": (False, "gate_proj up_proj down_proj"),
    "lora_head": (False, "lm_head"),
}
_EIGHT_WORKERS = ("litdata", "microllama", "openwebtext", "tinyllama", "tinystories")  # its other datasets have 4


def read(draft: Draft) -> None:
    pretrains = not draft.tree.has("checkpoint_dir")
    draft.read_table(_KEYS)
    draft.spell_shared_batch("train.global_batch_size")
    words.read_devices(draft, "devices", default="auto" if pretrains else 1)
    draft.read("train.precision", "precision", convert=words.precision)
    if "train.precision" not in draft.settings:
        draft.assume("train.precision", "bf16-mixed")
        draft.revise("train.precision", lambda _, machine: words.mixed(words.best_half(machine)))
    draft.spell_as("train.precision", "precision", words.LIGHTNING_PRECISIONS)
    dataset = words.bare(draft.text("data.class_path") or draft.text("data"))
    draft.read_table({"loader.num_workers": ("data.init_args.num_workers", 8 if dataset in _EIGHT_WORKERS else 4)})
    _read_optimizer(draft, pretrains)
    if pretrains:
        _read_pretraining(draft)
    else:
        _read_fine_tuning(draft)
    draft.assume_all({"train.attention": "sdpa", "train.loss": "chunked", "train.padded": pretrains})
    _by_ranks(draft, "train.strategy", "ddp", "fsdp")
    _by_ranks(draft, "train.activation_checkpointing", False, not pretrains)
    _by_ranks(draft, "model.load", "direct", "direct" if pretrains else "mmap")
    draft.cannot_change("train.attention", "train.loss", "train.offload", "loader.prefetch_factor")


def _by_ranks(draft: Draft, key: str, alone: object, together: object) -> None:
    """No key says so: its scripts decide by the number of devices."""
    draft.assume(key, alone, "litgpt's rule for this many devices")
    draft.revise(key, lambda job, _: together if job.world_size > 1 else alone)
    draft.cannot_change(key)


def _read_optimizer(draft: Draft, pretrains: bool) -> None:
    name = "optimizer.class_path" if draft.tree.is_section("optimizer") else "optimizer"
    words.read_optimizer(draft, name)
    draft.assume("optimizer.name", "adamw")
    if draft.word("quantize").startswith("bnb."):
        draft.state("optimizer.name", "paged_adamw", "quantize")
    elif pretrains:
        draft.assume("optimizer.impl", "fused")
    draft.state_if_on("optimizer.impl", "fused", "optimizer.init_args.fused")
    draft.spell_choices("optimizer.impl", {"fused": {"optimizer.init_args.fused": True}} if "." in name else {})

    def eight_bit(value: str, job: Job) -> dict[str, str] | None:
        return {name: "bitsandbytes.optim.AdamW8bit"} if value == "adamw_8bit" and job.world_size == 1 else None

    draft.spell("optimizer.name", eight_bit)


def _read_pretraining(draft: Draft) -> None:
    draft.assume_all({"model.method": "full", "train.compile": True})
    draft.cannot_change("model.method")
    guessing.guess(draft, ("model.params",))
    if "model.params" not in draft.settings:
        draft.read("model.path", "model_name")
    draft.leave_out(unmodelled.HYBRID_SHARDING, (draft.value("launch.nnodes") or 1) > 1)


def _read_fine_tuning(draft: Draft) -> None:
    if folder := draft.text("checkpoint_dir"):
        is_there = references.find(folder, draft.tree.file, os.path.isdir)
        downloaded = folder.removeprefix("checkpoints/")  # it fetches a missing folder by the Hub id in its path
        draft.state("model.path", folder if is_there else downloaded, "checkpoint_dir")
    quantize = draft.word("quantize")
    if not draft.tree.has("lora_r", "lora_alpha", *_TARGETS):
        # The command picks the method. Only the adapter scripts have `quantize` without LoRA's keys.
        draft.assume("model.method", "full", origin="default" if draft.tree.has("quantize") else "framework")
        draft.spell_choices("model.method", {"lora": "litgpt finetune_lora ..."})
        return
    draft.state("model.method", "qlora" if quantize else "lora", "quantize" if quantize else "lora_r")
    draft.spell("model.method", lambda _, job: {"quantize": "bnb.nf4"} if job.world_size == 1 else None)
    draft.read_table(_LORA)
    chosen = [
        layers for name, (on, layers) in _TARGETS.items() if draft.switch(name) or (on and draft.switch(name) is None)
    ]
    draft.assume("model.lora_targets", tuple(" ".join(chosen).split()), "litgpt's lora_* switches")
    draft.assume_all({"model.kbit_upcast": False, "model.double_quant": quantize.endswith("-dq")})
    draft.assume("model.quant_bits", 8 if "int8" in quantize else 4)
    if (precision := draft.value("train.precision") or "").endswith("-true"):
        draft.assume("model.lora_dtype", words.DTYPES[precision[:4]])
