"""litgpt's configs for fine-tuning and pretraining."""

from preflight.job.dialects.toolkit import dimensions, optimizers, parallelism, schedule, unmodelled, words
from preflight.job.dialects.toolkit.reader import ConfigReader, Table
from preflight.job.scope import is_unresolved
from preflight.records.job import Job

_KEYS: Table = {
    "train.batch_size": ("train.micro_batch_size", 1),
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


def read(reader: ConfigReader) -> None:
    """Read a config, or the same keys as flags. The subcommand picks the script."""
    subcommand = reader.tree.call.subcommand
    pretrains = subcommand == "pretrain" if subcommand else not reader.tree.has("checkpoint_dir")
    reader.read_table(_KEYS)
    schedule.read_steps(reader, "train.max_steps", "train.save_interval")
    parallelism.read_shared_batch(reader, "train.global_batch_size", 512 if pretrains else 16)
    words.read_devices(reader, "devices", default="auto" if pretrains else 1)
    reader.read("train.precision", "precision", convert=words.precision)
    if "train.precision" not in reader.settings:
        reader.assume("train.precision", "bf16-mixed")
        reader.revise("train.precision", lambda _, machine: words.mixed(words.best_half(machine)))
    reader.spell_as("train.precision", "precision", words.LIGHTNING_PRECISIONS)
    dataset = words.bare(reader.text("data.class_path") or reader.text("data"))
    reader.read_table({"loader.num_workers": ("data.init_args.num_workers", 8 if dataset in _EIGHT_WORKERS else 4)})
    _read_optimizer(reader, pretrains)
    if pretrains:
        _read_pretraining(reader)
    else:
        _read_fine_tuning(reader)
    reader.assume_all({"train.attention": "sdpa", "train.loss": "chunked", "train.padded": pretrains})
    if operands := [word for word in reader.tree.call.operands if not is_unresolved(word)]:
        reader.put("model.path", _model(reader, operands[0]), reader.scope.source("the litgpt command"))
    reader.assume("train.fsdp_version", 1)
    reader.assume_all({"train.offload": "none", "train.save": "gathered", "dataset.cache": "none"})
    _by_ranks(reader, "train.strategy", "ddp", "fsdp")
    _by_ranks(reader, "train.activation_checkpointing", False, not pretrains)
    _by_ranks(reader, "model.load", "direct", "direct" if pretrains else "mmap")
    reader.cannot_change("train.attention", "train.loss", "train.offload", "loader.prefetch_factor")


def _by_ranks(reader: ConfigReader, key: str, alone: object, together: object) -> None:
    """No key says so: its scripts decide by the number of devices."""
    reader.assume(key, alone, "litgpt's rule for this many devices")
    reader.revise(key, lambda job, _: together if job.world_size > 1 else alone)
    reader.cannot_change(key)


def _read_optimizer(reader: ConfigReader, pretrains: bool) -> None:
    name = "optimizer.class_path" if reader.tree.is_section("optimizer") else "optimizer"
    optimizers.read_optimizer(reader, name, default="adamw")
    if reader.word("quantize").startswith("bnb."):
        reader.state("optimizer.name", "paged_adamw", "quantize")
    elif pretrains:
        reader.assume("optimizer.impl", "fused")
    reader.state_if_on("optimizer.impl", "fused", "optimizer.init_args.fused")
    reader.assume("optimizer.impl", "foreach")
    reader.spell_choices("optimizer.impl", {"fused": {"optimizer.init_args.fused": True}} if "." in name else {})

    def eight_bit(value: str, job: Job) -> dict[str, str] | None:
        return {name: "bitsandbytes.optim.AdamW8bit"} if value == "adamw_8bit" and job.world_size == 1 else None

    reader.spell("optimizer.name", eight_bit)


def _read_pretraining(reader: ConfigReader) -> None:
    reader.assume_all({"model.method": "full", "train.compile": True})
    reader.cannot_change("model.method")
    dimensions.read_dimensions(reader.section("model_config"))
    if "model.config" not in reader.settings:
        reader.read("model.path", "model_name")
    if (reader.value("launch.nnodes") or 1) > 1:
        reader.assume("train.shard_group", "node")


def _model(reader: ConfigReader, folder: str) -> str:
    """It fetches a missing folder by the Hub id in its path."""
    return folder if reader.scope.find_folder(folder) else folder.removeprefix("checkpoints/")


def _read_fine_tuning(reader: ConfigReader) -> None:
    if folder := reader.text("checkpoint_dir"):
        reader.state("model.path", _model(reader, folder), "checkpoint_dir")
    quantize = reader.word("quantize")
    names_lora = reader.tree.call.subcommand in ("finetune", "finetune_lora")
    if "adapter" in reader.tree.call.subcommand:
        reader.assume("model.method", "qlora" if quantize else "lora", "the command trains adapters")
        reader.leave_out(unmodelled.OTHER_ADAPTER, True)
        return
    if not names_lora and not reader.tree.has("lora_r", "lora_alpha", *_TARGETS):
        # The command picks the method. Only the adapter scripts have `quantize` without LoRA's keys.
        reader.assume("model.method", "full", origin="default" if reader.tree.has("quantize") else "framework")
        reader.spell_choices("model.method", {"lora": "litgpt finetune_lora ..."})
        return
    reader.state("model.method", "qlora" if quantize else "lora", "quantize" if quantize else "lora_r")
    reader.spell("model.method", lambda _, job: {"quantize": "bnb.nf4"} if job.world_size == 1 else None)
    reader.read_table(_LORA)
    chosen = [
        layers for name, (on, layers) in _TARGETS.items() if reader.switch(name) or (on and reader.switch(name) is None)
    ]
    reader.assume("model.lora_targets", tuple(" ".join(chosen).split()), "litgpt's lora_* switches")
    reader.assume_all({"model.kbit_upcast": False, "model.double_quant": quantize.endswith("-dq")})
    reader.assume("model.quant_bits", 8 if "int8" in quantize else 4)
    if (precision := reader.value("train.precision") or "").endswith("-true"):
        reader.assume("model.lora_dtype", words.DTYPES[precision[:4]])
