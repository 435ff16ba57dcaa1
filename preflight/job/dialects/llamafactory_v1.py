"""LLaMA-Factory's second trainer, which has keys of its own."""

from preflight.job.dialects import deepspeed, trainer
from preflight.job.dialects.toolkit import unmodelled, words
from preflight.job.dialects.toolkit.draft import Draft, Table

_KEYS: Table = {
    "model.path": ("model", None),
    "train.batch_size": ("micro_batch_size", 1),
    "train.global_batch_size": ("global_batch_size", None),
    "train.seq_len": ("cutoff_len", 2048),
    "train.activation_checkpointing": ("enable_activation_checkpointing", True),
    "train.output_dir": ("output_dir", None),
    "loader.num_workers": ("batching_workers", 16),
}
_LORA: Table = {
    "model.lora_rank": ("peft_config.r", 8),
    "model.lora_dropout": ("peft_config.lora_dropout", None),
    "model.lora_targets": ("peft_config.target_modules", ("all-linear",)),
}


def read(draft: Draft) -> None:
    if draft.tree.has("peft_config.export_dir"):
        draft.does_not_train("exporting a model")
        return
    draft.read_table(_KEYS)
    draft.spell_shared_batch("global_batch_size")
    draft.assume("launch.nproc", "auto")
    _read_method(draft)
    words.read_optimizer(draft, "optim_config.name")
    draft.assume("optimizer.name", "adamw")
    draft.read("train.attention", "flash_attn", default="sdpa", convert=trainer.attention)
    # Whether weights are raised to fp32 depends on how they are first built.
    draft.assume("train.precision", "fp32" if draft.switch("bf16") is False else "bf16-mixed", origin="default")
    if "liger" in draft.word("kernel_config.name"):
        draft.state("train.loss", "fused", "kernel_config.name", "guessed")
    if draft.word("dist_config.name").startswith("fsdp"):
        draft.state("train.strategy", "fsdp", "dist_config.name")
    draft.spell_as("train.strategy", "dist_config.name", {"fsdp": "fsdp2"})
    draft.cannot_change("train.offload", "model.load", "optimizer.name", "optimizer.impl", "train.loss")
    deepspeed.follow(draft, "dist_config.config_file")
    unmodelled.read_parallelism(draft, context="cp_size", expert="dist_config.ep_size")
    draft.leave_out(unmodelled.PREFERENCE_PAIRS, draft.tree.has("pref_loss", "pref_beta"))


def _read_method(draft: Draft) -> None:
    kind = draft.word("peft_config.name")
    if kind == "lora":
        draft.state("model.method", "qlora" if draft.tree.is_section("quant_config") else "lora", "peft_config.name")
        draft.read_table(_LORA)
    draft.assume("model.method", "full")
    draft.leave_out(unmodelled.PARTLY_FROZEN, kind == "freeze")
    lora = {"peft_config.name": "lora"}
    qlora = {**lora, "quant_config.name": "bnb", "quant_config.quantization_bit": 4}
    draft.spell_choices("model.method", {"lora": lora, "qlora": qlora})
