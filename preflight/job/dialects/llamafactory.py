"""LLaMA-Factory's configs, on top of the Trainer's arguments."""

import re
from typing import Any

from preflight.inputs import scalars
from preflight.job.dialects import trainer
from preflight.job.dialects.toolkit import unmodelled, words
from preflight.job.dialects.toolkit.draft import Draft, Table

_KEYS: Table = {"model.path": ("model_name_or_path", None), "train.seq_len": ("cutoff_len", 2048)}
_LORA: Table = {
    "model.lora_rank": ("lora_rank", 8),
    "model.lora_dropout": ("lora_dropout", 0.0),
    "model.lora_targets": ("lora_target", ("all-linear",)),
    "model.double_quant": ("double_quantization", True),
}
_METHODS = {"full": "full", "freeze": "full", "lora": "lora", "oft": "lora"}
_STAGES = {
    "dpo": unmodelled.PREFERENCE_PAIRS,
    "kto": unmodelled.PREFERENCE_PAIRS,
    "ppo": unmodelled.GENERATION,
    "rm": unmodelled.REWARD_MODEL,
}
_SEES = r"_vl|llava|omni|audio|mllama|paligemma|pixtral|minicpm_[vo]|\dv$"  # in a template's name


def read(draft: Draft) -> None:
    if purpose := _other_purpose(draft):
        draft.does_not_train(purpose)
        return
    draft.read_table(_KEYS)
    trainer.read_arguments(draft)
    draft.assume("launch.nproc", "auto")
    draft.spell("launch.nproc", lambda count, _: f"export NPROC_PER_NODE={count}")
    _read_method(draft)
    _read_step(draft)
    _read_precision(draft)
    uses_fsdp = trainer.read_sharding(draft)
    trainer.upcast_when(draft)
    if not uses_fsdp and "model.load" not in draft.settings:  # an accelerate config may still bring FSDP
        draft.assume("model.load", "direct")
        draft.revise("model.load", lambda job, _: "mmap" if job.train.strategy == "fsdp" else "direct")
    _read_unmodelled(draft)


def _other_purpose(draft: Draft) -> str | None:
    if draft.switch("do_train"):
        return None
    if draft.tree.first("export_dir"):
        return "exporting a model"
    if draft.first_on("do_predict", "do_eval") or draft.tree.first("task"):
        return "evaluation"
    return "inference" if draft.tree.first("infer_backend") else None


def _method(written: Any) -> str:
    if (word := words.bare(written)) not in _METHODS:
        raise ValueError("one of " + ", ".join(_METHODS))
    return _METHODS[word]


def _read_method(draft: Draft) -> None:
    draft.read("model.method", "finetuning_type", default="lora", convert=_method)
    if draft.value("model.method") == "lora":
        draft.read_table(_LORA)
        if (bits := draft.number("quantization_bit") or 0) > 0:
            draft.state("model.method", "qlora", "quantization_bit")
            draft.state("model.quant_bits", 8 if bits > 4 else 4, "quantization_bit")
    draft.assume("model.kbit_upcast", False)
    lora = {"finetuning_type": "lora"}
    draft.spell_choices("model.method", {"lora": lora, "qlora": {**lora, "quantization_bit": 4}})


def _attention(written: Any) -> str:
    word = words.bare(written)
    return {"disabled": "eager", "true": "flash", "false": "sdpa"}.get(word) or trainer.attention(word)


def _read_step(draft: Draft) -> None:
    key, off = "train.activation_checkpointing", "disable_gradient_checkpointing"
    draft.read(key, off, default=True, convert=lambda written: not scalars.boolean(written))
    draft.state_if_on(key, True, "gradient_checkpointing")
    draft.spell_as(key, off, {True: False, False: True})
    draft.read("train.attention", "flash_attn", default="sdpa", convert=_attention)
    draft.spell_as("train.attention", "flash_attn", {"sdpa": "sdpa", "flash": "fa2", "eager": "disabled"})
    if not draft.state_if_on("train.loss", "fused", "enable_liger_kernel", "use_unsloth"):
        draft.assume("train.loss", "plain")
    draft.spell_choices("train.loss", {"fused": {"enable_liger_kernel": True}})
    if not draft.state_if_on("train.padded", True, "packing", "neat_packing"):
        draft.assume("train.padded", draft.word("stage") == "pt" and draft.switch("packing") is None)
    if draft.state_if_on("optimizer.name", "muon", "use_muon"):
        draft.cannot_change("optimizer.name")


def _read_precision(draft: Draft) -> None:
    """Trained weights are raised to fp32, unless `pure_bf16` or BAdam leaves them as they were loaded."""
    autocast, pure = draft.first_on("bf16", "fp16"), draft.first_on("pure_bf16", "use_badam")
    if pure:
        draft.state("train.precision", words.pure(autocast or "bf16"), pure)
        draft.assume("train.autocast", bool(autocast))
    elif autocast:
        draft.state("train.precision", words.mixed(autocast), autocast)
    elif draft.value("model.method") == "full":
        draft.assume("train.precision", "fp32")
    else:
        draft.assume("train.precision", "bf16-true", "the checkpoint's type, usually", "default")
    choices = {f"{kind}-mixed": {kind: True} for kind in ("bf16", "fp16")}
    draft.spell_choices("train.precision", {**choices, "bf16-true": {"pure_bf16": True, "fp16": None}})


def _read_unmodelled(draft: Draft) -> None:
    tree = draft.tree
    if part := _STAGES.get(draft.word("stage")):
        draft.unmodelled.append(part)
    sees = tree.has("image_max_pixels", "video_max_pixels", "freeze_vision_tower")
    draft.leave_out(unmodelled.VISION, sees or re.search(_SEES, draft.word("template")))
    draft.leave_out(unmodelled.PARTLY_FROZEN, draft.word("finetuning_type") == "freeze")
    low_rank = draft.first_on("use_galore", "use_apollo", "use_badam", "use_adam_mini")
    draft.leave_out(unmodelled.LOW_RANK_OPTIMIZER, low_rank)
    draft.leave_out(unmodelled.EXPERTS_ELSEWHERE, draft.switch("use_kt"))
    draft.leave_out(unmodelled.ACTIVATION_OFFLOAD, draft.first_on("use_unsloth", "use_unsloth_gc"))
    draft.leave_out(unmodelled.FP8, draft.switch("fp8"))
    kinds = ("tensor", "pipeline", "expert")
    unmodelled.read_parallelism(draft, **{kind: f"{kind}_model_parallel_size" for kind in kinds})
