"""torchtitan's TOML job configs. Older releases keep the degrees under `[training]` and `[experimental]`."""

import re
from typing import Any

from preflight.job.dialects.toolkit import optimizers, parallelism, schedule, unmodelled, words
from preflight.job.dialects.toolkit.reader import ConfigReader, Table

KEPT_CHECKPOINTS = 10
SAVE_STEPS = 500

_KEYS: Table = {
    "train.batch_size": ("training.local_batch_size training.batch_size", 8),
    "train.seq_len": ("training.seq_len", 2048),
    "loader.num_workers": ("training.dataloader.num_workers dataloader.num_workers", 0),
    "loader.prefetch_factor": ("training.dataloader.prefetch_factor", None),
    "loader.pin_memory": ("training.dataloader.pin_memory", False),
}
_MODES = {"none": False, "full": True, "selective": "selective", "memorybudget": "selective"}
_IMPLEMENTATIONS = {"fused": "fused", "foreach": "foreach", "loop": "for-loop"}


def read(reader: ConfigReader) -> None:
    """Read a job config."""
    reader.read_table(_KEYS)
    schedule.read_steps(reader, "training.steps")
    _read_model(reader)
    _read_precision(reader)
    _read_parallelism(reader)
    _read_step(reader)
    reader.assume("launch.nproc", "auto", "run_train.sh's NGPU", "default")
    reader.spell("launch.nproc", lambda count, _: f"export NGPU={count}")
    if reader.first_on("checkpoint.enable", "checkpoint.enable_checkpoint"):
        reader.read("train.output_dir", "job.dump_folder", default="./outputs")
        reader.read("train.save_every", "checkpoint.interval", default=SAVE_STEPS, convert=schedule.step_count)
        reader.read(
            "train.keep_checkpoints", "checkpoint.keep_latest_k", default=KEPT_CHECKPOINTS, convert=lambda k: k or None
        )
        reader.spell(
            "train.keep_checkpoints", lambda count, _: {"checkpoint.keep_latest_k": count} if count > 1 else None
        )
    fixed = {"model.method": "full", "model.load": "direct", "train.attention": "sdpa", "train.padded": True}
    reader.assume_all({**fixed, "train.sync_each_batch": True, "train.save": "sharded", "dataset.cache": "none"})
    reader.cannot_change(*fixed, "train.loss", "optimizer.name")


def _read_model(reader: ConfigReader) -> None:
    """`hf_assets_path` often holds only a tokenizer, so the name and flavour tell the model."""
    name, flavor = reader.word("model.name") or "llama3", reader.text("model.flavor")
    if flavor.lower().startswith(("debug", "flux-debug")):
        return
    if reader.tree.first("hf_transformers.model"):
        reader.read("model.path", "hf_transformers.model")
    elif flavor:
        reader.state("model.path", f"{name}-{flavor}".replace("flux-flux", "flux"), "model.flavor")
    reader.leave_out(unmodelled.SEPARATE_TOWER, name == "vlm")


def _read_precision(reader: ConfigReader) -> None:
    stored, computed = "training.dtype", "training.mixed_precision_param"
    if reader.word(stored) not in ("", "float32"):
        reader.read("train.precision", stored, convert=words.pure_type)
    else:
        reader.read("train.precision", computed, default="bf16-mixed", convert=words.precision)
    choices = {"bf16-true": {stored: "bfloat16"}, "bf16-mixed": {computed: "bfloat16"}}
    reader.spell_choices("train.precision", choices)
    is_fp8 = re.search("float8|mx", reader.word("model.converters")) or reader.switch("float8.enable_float8_linear")
    reader.leave_out(unmodelled.FP8, is_fp8)


def _read_parallelism(reader: ConfigReader) -> None:
    def name(kind: str) -> str:
        names = [f"{section}.{kind}_degree" for section in ("parallelism", "training", "experimental")]
        return reader.tree.first(*names) or names[0]

    kinds = ("tensor", "pipeline", "context", "expert")
    parallelism.read_degrees(reader, **{kind: name(f"{kind}_parallel") for kind in kinds})
    if "train.tensor_parallel" in reader.settings:
        reader.assume("train.sequence_parallel", True)
    shards, copies = name("data_parallel_shard"), name("data_parallel_replicate")
    is_split = any(f"train.{kind}_parallel" in reader.settings for kind in kinds)
    if reader.number(shards) == 1 and not is_split:
        reader.state("train.strategy", "ddp", shards)
    else:
        reader.state("train.strategy", "fsdp", shards, "stated" if reader.tree.first(shards) else "framework")
        reader.assume("train.fsdp_version", 2)
        parallelism.read_replicas(reader, copies)
    reader.spell_choices("train.strategy", {"fsdp": {shards: -1, copies: 1}})
    reshard = "parallelism.fsdp_reshard_after_forward"
    if reader.word(reshard) == "never":
        reader.state("train.reshard", False, reshard)
    reader.state_if_on("train.offload", "all", "training.enable_cpu_offload")
    reader.assume("train.offload", "none")
    reader.spell_as("train.offload", "training.enable_cpu_offload", {"none": False, "all": True})
    parallelism.read_shared_batch(reader, "training.global_batch_size")


def _mode(written: Any) -> Any:
    if (word := words.bare(written)) not in _MODES:
        raise ValueError("none, selective, full or memory_budget")
    return _MODES[word]


def _read_step(reader: ConfigReader) -> None:
    mode, implementation = "activation_checkpoint.mode", "optimizer.implementation"
    if reader.tree.entry(mode) and not reader.tree.first(mode):  # "None" reads as an empty value
        reader.state("train.activation_checkpointing", False, mode)
    reader.read("train.activation_checkpointing", mode, default="selective", convert=_mode)
    reader.spell_as("train.activation_checkpointing", mode, {True: "full", "selective": "selective"})
    optimizers.read_optimizer(reader, "optimizer.name", default="adamw")
    reader.read(
        "optimizer.impl", implementation, default="fused", convert=lambda kind: words.bare(kind).replace("forl", "l")
    )
    reader.state_if_on("optimizer.impl", "in-backward", "optimizer.early_step_in_backward")
    reader.spell_as("optimizer.impl", implementation, _IMPLEMENTATIONS)
    if switch := reader.first_on("compile.enable", "training.compile"):
        if "model" in (reader.word("compile.components") or "model"):
            reader.state("train.compile", True, switch)
        else:  # a compiled loss keeps as little as a chunked one
            reader.state("train.loss", "chunked", "compile.components")
    reader.assume("train.loss", "plain")
