"""The flags of Megatron-LM's `pretrain_*.py`, which its many forks keep."""

import os
import re

from preflight.job.dialects import deepspeed
from preflight.job.dialects.toolkit import dimensions, objectives, optimizers, parallelism, schedule, unmodelled
from preflight.job.dialects.toolkit.reader import ConfigReader, Table
from preflight.records.settings import Unmodelled

_KEYS: Table = {
    "train.batch_size": ("micro-batch-size", None),
    "train.seq_len": ("decoder-seq-length seq-length encoder-seq-length", None),
    "train.output_dir": ("save", None),
    "loader.num_workers": ("num-workers", 2),
}
_FIXED = {"model.method": "full", "model.load": "direct", "train.padded": True, "dataset.cache": "none"}
_OTHER_LAYERS = ("hybrid_override_pattern", "hybrid_layer_pattern", "multi_latent_attention", "moe_layer_freq")
_FROZEN = {"vision": ("freeze-ViT", False), "language": ("freeze-LM", False)}
_SMALLER_STATE = Unmodelled("optimizer state of less than 32 bits", 1 / 3, 1.0, ("optimizer",))


def read(reader: ConfigReader) -> None:
    """Read Megatron's flags, in which the model's dimensions stand too."""
    script = os.path.basename(reader.tree.call.program)
    if re.search("generat|inference|server|convert|export", script) or reader.switch("skip_train"):
        reader.does_not_train("inference")
        return
    reader.read_table(_KEYS)
    schedule.read_steps(reader, "train-iters", "save-interval")
    family = next((name for name in ("bert", "t5") if f"_{name}" in script), None)
    is_plain = not reader.tree.has(*_OTHER_LAYERS) and not any("lora" in name for name in reader.tree.entries)
    dimensions.read_dimensions(reader, {"model_type": family} if family else {}, "stated" if is_plain else "guessed")
    objectives.read_frozen(reader, _FROZEN)
    reader.leave_out(unmodelled.SEPARATE_TOWER, reader.tree.has("img-h", "vision-model-type"))
    read_step(reader, "-")
    if name := reader.first_on("bf16", "fp16"):
        reader.state("train.precision", f"{name}-mixed", name)
    reader.assume("train.precision", "fp32")
    choices = {"bf16-mixed": {"bf16": True, "fp16": None}, "fp16-mixed": {"fp16": True, "bf16": None}}
    reader.spell_choices("train.precision", choices)
    reader.assume_all({**_FIXED, "train.strategy": "ddp"})
    reader.cannot_change(*_FIXED)
    if reader.tree.has("deepspeed_config"):  # Megatron-DeepSpeed
        reader.settings.pop("train.strategy")
        deepspeed.follow(reader, "deepspeed_config")


def read_step(reader: ConfigReader, joint: str, global_batch: int | None = None) -> None:
    """Read parallelism, recomputation and the optimizer. `joint` stands between the words of a new flag."""

    def flag(name: str) -> str:
        return name.replace("_", joint)

    degrees = {kind: f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")}
    parallelism.read_degrees(reader, context="context_parallel_size", **degrees)
    parallelism.offer_context(reader, "context_parallel_size")
    reader.read("train.sequence_parallel", "sequence_parallel", default=False)
    parallelism.read_shared_batch(reader, flag("global_batch_size"), global_batch)
    _read_recomputation(reader)
    every_layer = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    recompute = {flag(name): value for name, value in every_layer.items()} | {"recompute_activations": None}
    reader.spell_choices("train.activation_checkpointing", {True: recompute})

    is_unfused = reader.word("attention_backend") in ("unfused", "local") or reader.word("transformer_impl") == "local"
    if is_unfused and not reader.first_on("use_flash_attn", "use_flash_attn_v2"):
        reader.state(
            "train.attention", "eager", reader.tree.first("attention_backend") or "transformer_impl", "guessed"
        )
    reader.assume("train.attention", "sdpa", "Transformer Engine's fused attention")

    optimizers.read_optimizer(reader, "optimizer", default="adamw")
    reader.assume_all({"optimizer.impl": "fused", "train.save": "sharded"})
    reader.state_if_on("train.strategy", "zero1", "use_distributed_optimizer")
    reader.state_if_on("train.strategy", "fsdp", "use_megatron_fsdp", "use_custom_fsdp", "use_torch_fsdp2")
    reader.spell_choices("train.strategy", {"zero1": {flag("use_distributed_optimizer"): True}})
    reader.state_if_on("train.offload", "optimizer", "optimizer_cpu_offload")
    reader.assume("train.offload", "none")
    offload = {flag("optimizer_cpu_offload"): True, flag("use_precision_aware_optimizer"): True}
    reader.spell(
        "train.offload", lambda what, job: offload if (what, job.train.strategy) == ("optimizer", "zero1") else None
    )
    reader.cannot_change("train.attention", "train.loss", "optimizer.name", "optimizer.impl")
    reader.leave_out(_SMALLER_STATE, reader.switch("use_precision_aware_optimizer"))
    reader.leave_out(unmodelled.FP8, reader.tree.first("fp8_format", "fp4_format"))


def _read_recomputation(reader: ConfigReader) -> None:
    """Its `selective` recomputes only attention's scores by default, which a fused kernel never keeps."""
    key, granularity = "train.activation_checkpointing", reader.word("recompute_granularity")
    if granularity == "full" and reader.word("recompute_method") != "block":
        reader.state(key, True, "recompute_granularity")
    elif granularity == "full" or reader.word("recompute_modules") not in ("", "core_attn"):
        reader.state(key, "selective", "recompute_granularity", "guessed")
    elif not reader.state_if_on(key, True, "checkpoint_activations"):
        reader.assume(key, False)
