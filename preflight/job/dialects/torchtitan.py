"""torchtitan's TOML job configs. Older releases keep the degrees under `[training]` and `[experimental]`."""

import re
from typing import Any

from preflight.job.dialects.toolkit import unmodelled, words
from preflight.job.dialects.toolkit.draft import Draft, Table

KEPT_CHECKPOINTS = 10

_KEYS: Table = {
    "train.batch_size": ("training.local_batch_size training.batch_size", 8),
    "train.seq_len": ("training.seq_len", 2048),
    "loader.num_workers": ("training.dataloader.num_workers dataloader.num_workers", 0),
    "loader.prefetch_factor": ("training.dataloader.prefetch_factor", None),
    "loader.pin_memory": ("training.dataloader.pin_memory", False),
}
_MODES = {"none": False, "full": True, "selective": "selective", "memorybudget": "selective"}
_IMPLEMENTATIONS = {"fused": "fused", "foreach": "foreach", "loop": "for-loop"}


def read(draft: Draft) -> None:
    draft.read_table(_KEYS)
    _read_model(draft)
    _read_precision(draft)
    _read_parallelism(draft)
    _read_step(draft)
    draft.assume("launch.nproc", "auto", "run_train.sh's NGPU", "default")
    draft.spell("launch.nproc", lambda count, _: f"export NGPU={count}")
    if draft.first_on("checkpoint.enable", "checkpoint.enable_checkpoint"):
        draft.read("train.output_dir", "job.dump_folder", default="./outputs")
        draft.read(
            "train.keep_checkpoints", "checkpoint.keep_latest_k", default=KEPT_CHECKPOINTS, convert=lambda k: k or None
        )
        draft.spell(
            "train.keep_checkpoints", lambda count, _: {"checkpoint.keep_latest_k": count} if count > 1 else None
        )
    fixed = {"model.method": "full", "model.load": "direct", "train.attention": "sdpa", "train.padded": True}
    draft.assume_all({**fixed, "train.sync_each_batch": True})
    draft.cannot_change(*fixed, "train.loss", "optimizer.name")


def _read_model(draft: Draft) -> None:
    """`hf_assets_path` often holds only a tokenizer, so the name and flavour tell the model."""
    name, flavor = draft.word("model.name") or "llama3", draft.text("model.flavor")
    if flavor.lower().startswith(("debug", "flux-debug")):
        return
    if draft.tree.first("hf_transformers.model"):
        draft.read("model.path", "hf_transformers.model")
    elif flavor:
        draft.state("model.path", f"{name}-{flavor}".replace("flux-flux", "flux"), "model.flavor")
    draft.leave_out(unmodelled.VISION, name == "vlm")


def _read_precision(draft: Draft) -> None:
    stored, computed = "training.dtype", "training.mixed_precision_param"
    if draft.word(stored) not in ("", "float32"):
        draft.read("train.precision", stored, convert=lambda written: words.pure(words.number_type(written)))
    else:
        draft.read("train.precision", computed, default="bf16-mixed", convert=words.precision)
    choices = {"bf16-true": {stored: "bfloat16"}, "bf16-mixed": {computed: "bfloat16"}}
    draft.spell_choices("train.precision", choices)
    is_fp8 = re.search("float8|mx", draft.word("model.converters")) or draft.switch("float8.enable_float8_linear")
    draft.leave_out(unmodelled.FP8, is_fp8)


def _read_parallelism(draft: Draft) -> None:
    def name(kind: str) -> str:
        names = [f"{section}.{kind}_degree" for section in ("parallelism", "training", "experimental")]
        return draft.tree.first(*names) or names[0]

    kinds = ("tensor", "pipeline", "context")
    share_a_batch = unmodelled.read_parallelism(draft, **{kind: name(f"{kind}_parallel") for kind in kinds})
    unmodelled.read_parallelism(draft, expert=name("expert_parallel"))
    shards = name("data_parallel_shard")
    if draft.number(shards) == 1 and share_a_batch == 1:
        draft.state("train.strategy", "ddp", shards)
    else:
        draft.state("train.strategy", "fsdp", shards, "stated" if draft.tree.first(shards) else "framework")
        draft.leave_out(unmodelled.HYBRID_SHARDING, (draft.number(name("data_parallel_replicate")) or 1) > 1)
    draft.spell_choices("train.strategy", {"fsdp": {shards: -1, name("data_parallel_replicate"): 1}})
    draft.leave_out(unmodelled.UNSHARDED_WEIGHTS, draft.word("parallelism.fsdp_reshard_after_forward") == "never")
    draft.state_if_on("train.offload", "all", "training.enable_cpu_offload")
    draft.spell_as("train.offload", "training.enable_cpu_offload", {"none": False, "all": True})

    whole = "training.global_batch_size"
    if (samples := draft.number(whole) or 0) > 0:  # our global batch counts every rank, and theirs only data ranks
        draft.state("train.global_batch_size", samples * share_a_batch, whole)
    draft.assume("train.grad_accum", 1)
    draft.spell(
        "train.grad_accum",
        lambda steps, job: {whole: steps * (job.train.batch_size or 1) * max(1, job.world_size // share_a_batch)},
    )


def _mode(written: Any) -> Any:
    if (word := words.bare(written)) not in _MODES:
        raise ValueError("none, selective, full or memory_budget")
    return _MODES[word]


def _read_step(draft: Draft) -> None:
    mode, implementation = "activation_checkpoint.mode", "optimizer.implementation"
    if draft.tree.entry(mode) and not draft.tree.first(mode):  # "None" reads as an empty value
        draft.state("train.activation_checkpointing", False, mode)
    draft.read("train.activation_checkpointing", mode, default="selective", convert=_mode)
    draft.spell_as("train.activation_checkpointing", mode, {True: "full", "selective": "selective"})
    words.read_optimizer(draft, "optimizer.name")
    draft.assume("optimizer.name", "adamw")
    draft.read(
        "optimizer.impl", implementation, default="fused", convert=lambda kind: words.bare(kind).replace("forl", "l")
    )
    draft.state_if_on("optimizer.impl", "in-backward", "optimizer.early_step_in_backward")
    draft.spell_as("optimizer.impl", implementation, _IMPLEMENTATIONS)
    if switch := draft.first_on("compile.enable", "training.compile"):
        if "model" in (draft.word("compile.components") or "model"):
            draft.state("train.compile", True, switch)
        else:  # a compiled loss keeps as little as a chunked one
            draft.state("train.loss", "chunked", "compile.components")
    draft.assume("train.loss", "plain")
