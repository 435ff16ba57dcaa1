"""LLaMA-Factory's configs, on top of the Trainer's arguments."""

from typing import Any

from preflight.inputs import scalars
from preflight.job.dialects import trainer
from preflight.job.dialects.toolkit import objectives, parallelism, unmodelled, words
from preflight.job.dialects.toolkit.reader import ConfigReader, Table
from preflight.records.settings import Unmodelled

FREEZE_LAYERS = 2
LOW_RANK = 16

_KEYS: Table = {"model.path": ("model_name_or_path", None), "train.seq_len": ("cutoff_len", 2048)}
_LORA: Table = {
    "model.lora_rank": ("lora_rank", 8),
    "model.lora_dropout": ("lora_dropout", 0.0),
    "model.lora_targets": ("lora_target", ("all-linear",)),
    "model.saved_modules": ("additional_target", None),
    "model.double_quant": ("double_quantization", True),
}
_METHODS = {"full": "full", "freeze": "full", "lora": "lora", "oft": "lora"}
_FROZEN = {
    "vision": ("freeze_vision_tower", True),
    "projector": ("freeze_multi_modal_projector", True),
    "language": ("freeze_language_model", False),
}
_ONE_LAYER_AT_A_TIME = Unmodelled("BAdam, which trains one layer at a time", 0.0, 0.25, ("gradients", "optimizer"))
_PACKAGES = {"use_unsloth": "unsloth", "use_galore": "galore_torch", "use_apollo": "apollo_torch", "use_badam": "badam"}


def read(reader: ConfigReader) -> None:
    """Read a config, or the same keys as flags."""
    if purpose := _other_purpose(reader):
        reader.does_not_train(purpose)
        return
    reader.read_table(_KEYS)
    trainer.read_arguments(reader)
    reader.assume("launch.nproc", "auto")
    reader.spell("launch.nproc", lambda count, _: f"export NPROC_PER_NODE={count}")
    _read_method(reader)
    _read_step(reader)
    _read_precision(reader)
    uses_fsdp = trainer.read_sharding(reader)
    trainer.upcast_when(reader)
    if not uses_fsdp and "model.load" not in reader.settings:  # an accelerate config may still bring FSDP
        reader.assume("model.load", "direct")
        reader.revise("model.load", lambda job, _: "mmap" if job.train.strategy == "fsdp" else "direct")
    _read_objective(reader)
    _read_optimizer(reader)
    reader.leave_out(unmodelled.EXPERTS_ELSEWHERE, reader.switch("use_kt"))
    reader.leave_out(unmodelled.FP8, reader.switch("fp8"))
    degrees = {kind: f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")}
    parallelism.read_degrees(reader, context="context_parallel_size", **degrees)
    reader.assume("dataset.cache", "none")


def _other_purpose(reader: ConfigReader) -> str | None:
    if reader.switch("do_train"):
        return None
    if reader.tree.first("export_dir"):
        return "exporting a model"
    if reader.first_on("do_predict", "do_eval") or reader.tree.first("task"):
        return "evaluation"
    return "inference" if reader.tree.first("infer_backend") else None


def _method(written: Any) -> str:
    if (word := words.bare(written)) not in _METHODS:
        raise ValueError("one of " + ", ".join(_METHODS))
    return _METHODS[word]


def _layers(written: Any) -> int:
    """A negative number trains the first layers, and not the last."""
    return scalars.integer(scalars.text(written).lstrip("-"))


def _read_method(reader: ConfigReader) -> None:
    reader.read("model.method", "finetuning_type", default="lora", convert=_method)
    if reader.value("model.method") == "lora":
        reader.read_table(_LORA)
        trainer.read_quantization(reader, "quantization_bit", reader.count("quantization_bit"))
    elif reader.word("finetuning_type") == "freeze":
        reader.read("model.trained_layers", "freeze_trainable_layers", default=FREEZE_LAYERS, convert=_layers)
    objectives.read_frozen(reader, _FROZEN)
    reader.assume("model.kbit_upcast", False)
    lora = {"finetuning_type": "lora"}
    reader.spell_choices("model.method", {"lora": lora, "qlora": {**lora, "quantization_bit": 4}})


def _attention(written: Any) -> str:
    word = words.bare(written)
    return {"disabled": "eager", "true": "flash", "false": "sdpa"}.get(word) or trainer.attention(word)


def _read_step(reader: ConfigReader) -> None:
    key, off = "train.activation_checkpointing", "disable_gradient_checkpointing"
    reader.read(key, off, default=True, convert=lambda written: not scalars.boolean(written))
    reader.state_if_on(key, True, *trainer.CHECKPOINTING)
    reader.spell_as(key, off, {True: False, False: True})
    trainer.read_attention(reader, "flash_attn", "sdpa", _attention)
    reader.spell_as("train.attention", "flash_attn", {"sdpa": "sdpa", "flash": "fa2", "eager": "disabled"})
    trainer.read_liger(reader, "enable_liger_kernel")
    reader.state_if_on("train.loss", "fused", "use_unsloth")
    reader.assume("train.loss", "plain")
    reader.state_if_on("train.activation_offload", True, "use_unsloth", "use_unsloth_gc")
    reader.require_if_on(_PACKAGES)
    if not reader.state_if_on("train.padded", True, "packing", "neat_packing"):
        reader.assume("train.padded", reader.word("stage") == "pt" and reader.switch("packing") is None)


def _read_precision(reader: ConfigReader) -> None:
    """Trained weights are raised to fp32, unless `pure_bf16` or BAdam leaves them as they were loaded."""
    autocast, pure = reader.first_on("bf16", "fp16"), reader.first_on("pure_bf16", "use_badam")
    if pure:
        reader.state("train.precision", words.pure(autocast or "bf16"), pure)
        reader.assume("train.autocast", bool(autocast))
    elif autocast:
        reader.state("train.precision", words.mixed(autocast), autocast)
        if reader.value("model.method") == "lora":
            reader.assume("model.dtype", words.DTYPES[autocast], "only the adapters are raised to fp32")
        reader.assume("model.lora_dtype", "float32")
    elif reader.value("model.method") == "full":
        reader.assume("train.precision", "fp32")
    else:
        reader.assume("train.precision", "bf16-true", "the checkpoint's type, usually", "default")
    impure = reader.turning_off("pure_bf16")
    choices = {f"{kind}-mixed": trainer.autocast_changes(reader, kind) | impure for kind in ("bf16", "fp16")}
    reader.spell_choices("train.precision", {**choices, "bf16-true": {"pure_bf16": True, "fp16": None}})


def _read_objective(reader: ConfigReader) -> None:
    objectives.read_objective(reader, "stage")
    if reader.value("train.objective") == "dpo" and reader.word("pref_loss") in ("orpo", "simpo"):
        reader.state("train.objective", "orpo", "pref_loss")
    reader.read("models.reference", "ref_model")
    if reader.value("train.objective") == "ppo":  # its critic is a head on the trained model
        reader.assume("models.critic", "none")
        if reader.word("reward_model_type") == "full":
            reader.read("models.reward", "reward_model")
        reader.assume("models.reward", "none")


def _read_optimizer(reader: ConfigReader) -> None:
    """These switches replace the Trainer's optimizer, and it refuses them beside adapters."""
    if switch := reader.first_on("use_galore", "use_apollo"):
        kind = switch.removeprefix("use_")
        rank = reader.count(f"{kind}_rank") or LOW_RANK
        trainer.use_low_rank(reader, switch, rank, bool(reader.switch(f"{kind}_layerwise")))
    if reader.state_if_on("optimizer.name", "muon", "use_muon") or reader.first_on("use_badam", "use_adam_mini"):
        reader.cannot_change("optimizer.name", "optimizer.impl")
    if reader.switch("use_badam"):
        reader.unmodelled.append(_ONE_LAYER_AT_A_TIME)
        reader.cannot_change("model.method")
    reader.leave_out(unmodelled.LEAN_OPTIMIZER, reader.switch("use_adam_mini"))
