"""nanotron's configs."""

from preflight.job.dialects.toolkit import dimensions, optimizers, parallelism, schedule, words
from preflight.job.dialects.toolkit.reader import ConfigReader, Table

_KEYS: Table = {
    "train.batch_size": ("tokens.micro_batch_size", None),
    "train.grad_accum": ("tokens.batch_accumulation_per_replica", 1),
    "train.seq_len": ("tokens.sequence_length", None),
    "train.activation_checkpointing": ("parallelism.recompute_layer", False),
    "train.output_dir": ("checkpoints.checkpoints_path", None),
    "loader.num_workers": ("data_stages.0.data.num_loading_workers data.num_loading_workers", 1),
}
_FIXED = {
    "model.method": "full",
    "model.load": "direct",
    "train.padded": True,
    "train.attention": "flash",
    "requires.packages": ("flash_attn",),
    "train.offload": "none",
    "train.save": "sharded",
    "dataset.cache": "none",
}


def read(reader: ConfigReader) -> None:
    """Read a config, in which the model's dimensions stand too."""
    reader.read_table(_KEYS)
    schedule.read_steps(reader, "tokens.train_steps", "checkpoints.checkpoint_interval")
    dimensions.read_dimensions(reader.section("model.model_config"))
    ranks = reader.section("parallelism")
    parallelism.read_degrees(
        ranks, tensor="tp", pipeline="pp", context="context_parallel_size", expert="expert_parallel_size"
    )
    ranks.read_choice("train.sequence_parallel", "tp_mode", {"reduce_scatter": True, "all_reduce": False})
    reader.read_choice("train.strategy", "optimizer.zero_stage", {"0": "ddp", "1": "zero1"}, default="ddp")
    keeps_copies = reader.switch("optimizer.accumulate_grad_in_fp32")
    convert = words.precision if keeps_copies else words.pure_type
    reader.read("train.precision", "model.dtype", default=convert("bfloat16"), convert=convert)
    optimizers.read_optimizer(reader, "optimizer.optimizer_factory.name", default="adamw")
    reader.state_if_on("optimizer.impl", "fused", "optimizer.optimizer_factory.torch_adam_is_fused")
    reader.spell_choices("optimizer.impl", {"fused": {"optimizer.optimizer_factory.torch_adam_is_fused": True}})
    reader.assume_all(_FIXED)
    reader.cannot_change(*_FIXED, "train.precision", "train.loss", "optimizer.name")
