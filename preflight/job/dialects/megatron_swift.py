"""ms-swift's `megatron` command: swift's keys for the model and the data, and Megatron's for the step."""

from preflight.job.dialects import megatron, swift, trainer
from preflight.job.dialects.toolkit import schedule, words
from preflight.job.dialects.toolkit.reader import ConfigReader, Table

GLOBAL_BATCH = 16

_KEYS: Table = {
    **swift.MODEL,
    **trainer.LOADER,
    "model.path": ("model mcore_model load", None),
    "train.batch_size": ("micro_batch_size", 1),
    "train.output_dir": ("output_dir save", None),
    "loader.num_workers": ("dataloader_num_workers num_workers", 4),
}


def read(reader: ConfigReader) -> None:
    """Read a `megatron sft`, `pt` or `rlhf` command, or its YAML."""
    reader.read_table(_KEYS)
    schedule.read_steps(reader, "train_iters", "save_interval save_steps")
    schedule.read_kept(reader, "save_total_limit")
    swift.read_model(reader, default_tuner="full")
    reader.spell_choices("model.method", {"lora": {reader.tree.first("train_type") or "tuner_type": "lora"}})
    swift.read_objective(reader, uses_vllm=True)
    megatron.read_step(reader, "_", GLOBAL_BATCH)
    reader.assume("train.strategy", "ddp" if reader.switch("use_distributed_optimizer") is False else "zero1")
    reader.state_if_on("train.precision", "fp16-mixed", "fp16")
    reader.read("train.precision", "torch_dtype", default="bf16-mixed", convert=words.precision)
    if reader.value("model.method") != "full":
        reader.assume("model.dtype", "bfloat16")
    reader.assume("model.load", "direct")
    reader.cannot_change("train.precision", "model.load")
