"""LLaMA-Factory's second trainer, which has keys of its own."""

from preflight.job.dialects import deepspeed, trainer
from preflight.job.dialects.toolkit import optimizers, parallelism, unmodelled
from preflight.job.dialects.toolkit.reader import ConfigReader, Table

_KEYS: Table = {
    "model.path": ("model", None),
    "train.batch_size": ("micro_batch_size", 1),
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


def read(reader: ConfigReader) -> None:
    """Read a config."""
    if reader.tree.has("peft_config.export_dir"):
        reader.does_not_train("exporting a model")
        return
    reader.read_table(_KEYS)
    parallelism.read_shared_batch(reader, "global_batch_size")
    reader.assume("launch.nproc", "auto")
    _read_method(reader)
    optimizers.read_optimizer(reader, "optim_config.name", default="adamw")
    reader.read("train.attention", "flash_attn", default="sdpa", convert=trainer.attention)
    # Whether weights are raised to fp32 depends on how they are first built.
    reader.assume("train.precision", "fp32" if reader.switch("bf16") is False else "bf16-mixed", origin="default")
    if "liger" in reader.word("kernel_config.name"):
        reader.state("train.loss", "fused", "kernel_config.name", "guessed")
    if reader.word("dist_config.name").startswith("fsdp"):
        reader.state("train.strategy", "fsdp", "dist_config.name")
    reader.spell_as("train.strategy", "dist_config.name", {"fsdp": "fsdp2"})
    reader.cannot_change("train.offload", "model.load", "optimizer.name", "optimizer.impl", "train.loss")
    deepspeed.follow(reader, "dist_config.config_file")
    parallelism.read_degrees(reader, context="cp_size dist_config.cp_size", expert="dist_config.ep_size")
    if name := reader.tree.first("pref_loss", "pref_beta"):
        reader.state("train.objective", "orpo" if reader.word("pref_loss") in ("orpo", "simpo") else "dpo", name)
    reader.assume_all({"train.offload": "none", "train.padded": False, "dataset.cache": "none"})


def _read_method(reader: ConfigReader) -> None:
    kind = reader.word("peft_config.name")
    if kind == "lora":
        reader.state("model.method", "qlora" if reader.tree.is_section("quant_config") else "lora", "peft_config.name")
        reader.read_table(_LORA)
    reader.assume("model.method", "full")
    reader.leave_out(unmodelled.PARTLY_FROZEN, kind == "freeze")
    lora = {"peft_config.name": "lora"}
    qlora = {**lora, "quant_config.name": "bnb", "quant_config.quantization_bit": 4}
    reader.spell_choices("model.method", {"lora": lora, "qlora": qlora})
