"""ms-swift's `sft`, `pt` and `rlhf`, on top of the Trainer's arguments."""

from preflight.job.dialects import deepspeed, trainer, trl
from preflight.job.dialects.toolkit import data_paths, objectives, parallelism, unmodelled, words
from preflight.job.dialects.toolkit.reader import Changes, ConfigReader, Table
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.settings import Setting, Unmodelled

SAMPLES_PER_STEP = 16  # accumulation makes up this many, unless it is given
COMPLETION_LENGTH = 512
VLLM_FRACTION = 0.9

MODEL: Table = {"model.path": ("model model_id_or_path", None), "train.seq_len": ("max_length packing_length", None)}
_DEFAULTS = {"train.batch_size": 1, "loader.num_workers": 1}  # where they differ from the Trainer's
_LORA: Table = {
    "model.lora_rank": ("lora_rank", 8),
    "model.lora_dropout": ("lora_dropout", 0.05),
    "model.lora_targets": ("target_modules", ("all-linear",)),
    "model.saved_modules": ("modules_to_save", None),
}
_FROZEN = {"vision": ("freeze_vit", True), "projector": ("freeze_aligner", True), "language": ("freeze_llm", False)}
_SHARDED_TEACHER = Unmodelled("a teacher that DeepSpeed shards by a config of its own", 0.1, 1.0, ("weights",))
_TUNER = ("tuner_type", "train_type", "sft_type")  # its name in releases 4, 3 and 2
_PRESETS = {  # what `--deepspeed` takes in place of a file
    "zero0": ("ddp", "none"),
    "zero1": ("zero1", "none"),
    "zero2": ("zero2", "none"),
    "zero3": ("zero3", "none"),
    "zero2_offload": ("zero2", "optimizer"),
    "zero3_offload": ("zero3", "all"),
}


def read(reader: ConfigReader) -> None:
    """Read a `swift` command or its YAML."""
    reader.read_table(MODEL)
    trainer.read_arguments(reader, eval_batch=1)
    for key, value in _DEFAULTS.items():
        if key in reader.settings and reader.settings[key].source.kind == "default":
            reader.settings[key] = reader.settings[key]._replace(value=value)
    if not reader.tree.first("gradient_accumulation_steps"):
        reader.revise("train.grad_accum", _accumulation)
    if reader.amount("split_dataset_ratio") or reader.tree.first("val_dataset"):
        reader.read_table({"train.eval_batch_size": ("per_device_eval_batch_size", 1)})
    data_paths.read_local_data(reader, "dataset")
    read_model(reader, default_tuner="lora")
    read_objective(reader, uses_vllm=False)
    _read_step(reader)
    _read_precision(reader)
    _read_sharding(reader)
    trainer.upcast_when(reader)


def _accumulation(job: Job, machine: Machine) -> int:
    return -(-SAMPLES_PER_STEP // ((job.train.batch_size or 1) * job.world_size))


def read_model(reader: ConfigReader, default_tuner: str) -> None:
    """Read what is trained, which Megatron-SWIFT writes alike. Every tuner but `full` is counted as LoRA."""
    name = reader.tree.first(*_TUNER) or _TUNER[0]
    reader.read(
        "model.method",
        name,
        default=default_tuner,
        convert=lambda tuner: "full" if words.bare(tuner) == "full" else "lora",
    )
    if reader.value("model.method") == "lora":
        reader.read_table(_LORA)
        trainer.read_quantization(reader, "quant_bits", reader.trial().count("quant_bits"))
        reader.read_table({"model.double_quant": ("bnb_4bit_use_double_quant", True)})
        reader.leave_out(unmodelled.OTHER_ADAPTER, reader.word(name) not in ("", "lora", "longlora", "unsloth"))
    quantized = {name: "lora", "quant_method": "bnb", "quant_bits": 4}
    reader.spell_choices("model.method", {"lora": {name: "lora"}, "qlora": quantized})
    objectives.read_frozen(reader, _FROZEN)
    freezes = reader.tree.first("freeze_parameters", "freeze_parameters_ratio", "freeze_parameters_regex")
    reader.leave_out(unmodelled.PARTLY_FROZEN, freezes or reader.count("lisa_activated_layers"))
    has_no_head = reader.word("task_type") in ("seq_cls", "embedding", "reranker", "generative_reranker")
    reader.leave_out(unmodelled.NO_VOCABULARY_HEAD, has_no_head or reader.tree.first("num_labels"))
    if not reader.state_if_on("train.padded", True, "packing"):
        reader.assume("train.padded", False)
    reader.assume("dataset.cache", "none")


def read_objective(reader: ConfigReader, uses_vllm: bool) -> None:
    """Read the method of `rlhf`, and the models that it adds. `uses_vllm` is the default."""
    is_rlhf = "rlhf" in (reader.tree.call.subcommand, reader.tree.call.program.rpartition(".")[2])
    objectives.read_objective(reader, "rlhf_type", "dpo" if is_rlhf else None)
    reader.read("models.reference", "ref_model")
    reader.read("models.teacher", "teacher_model")
    reader.read("models.reward", "reward_model", convert=lambda named: named[0] if isinstance(named, list) else named)
    reader.state_if_on("models.offload", True, "offload_teacher_model")
    reader.leave_out(_SHARDED_TEACHER, reader.tree.first("teacher_deepspeed"))
    objective = reader.value("train.objective")
    if objective == "ppo":
        reader.read("models.critic", "reward_model")
    if objective == "grpo" and reader.amount("beta") == 0:
        reader.state("models.reference", "none", "beta")
    if objective in objectives.GENERATING:
        prompt = reader.count("max_length") or trl.PROMPT_LENGTH
        objectives.read_lengths(reader, prompt, "max_completion_length response_length", COMPLETION_LENGTH)
        reader.read_table({"generation.group_size": ("num_generations", 8)})
        trl.read_generation_batch(reader)
    if objective in objectives.GENERATING or reader.switch("use_vllm"):
        trl.read_vllm(reader, VLLM_FRACTION, uses_vllm)
        reader.read("generation.sleeps", "sleep_level", default=False, convert=lambda level: str(level) != "0")
        reader.spell_as("generation.sleeps", "sleep_level", {True: 1})


def _read_step(reader: ConfigReader) -> None:
    trainer.read_checkpointing(reader, default=True)
    trainer.read_attention(reader, "attn_impl", default="sdpa")
    reader.spell_as("train.attention", "attn_impl", {"sdpa": "sdpa", "eager": "eager", "flash": "flash_attn"})
    trainer.read_liger(reader, "use_liger_kernel")  # without it, logits are kept only for tokens that have labels
    parallelism.read_degrees(reader, context="sequence_parallel_size", tensor="deepspeed_autotp_size")
    parallelism.offer_context(reader, "sequence_parallel_size")
    if reader.switch("use_galore"):
        trainer.use_low_rank(reader, "use_galore", reader.count("galore_rank") or trainer.GALORE_RANK, False)
    if reader.word("optimizer").startswith("muon"):
        reader.state("optimizer.name", "muon", "optimizer")


def _read_precision(reader: ConfigReader) -> None:
    """Autocast follows the weights' type. Trained fp16 weights are raised to fp32, and bf16 ones are not."""
    choices = {"bfloat16": "bf16-true", "float16": "fp16-mixed", "float32": "fp16-mixed"}
    reader.read_choice("train.precision", "torch_dtype", choices)
    if reader.value("model.method") != "full":
        words.read_dtype(reader, "torch_dtype")
    if "train.precision" not in reader.settings:
        reader.assume("train.precision", "bf16-true", "the checkpoint's type, usually")
        reader.revise("train.precision", lambda _, machine: choices[words.DTYPES[words.best_half(machine)]])
    reader.assume("train.autocast", True)


def _read_sharding(reader: ConfigReader) -> None:
    def preset(value: str, job: Job) -> Changes | None:
        wanted = (job.train.strategy, job.train.offload)
        if wanted == ("fsdp", "none"):
            return {"fsdp": "fsdp2", "deepspeed": None}
        return next(({"deepspeed": name, "fsdp": None} for name, its in _PRESETS.items() if its == wanted), None)

    if sharding := _PRESETS.get(reader.trial().word("deepspeed")):
        reader.state("train.strategy", sharding[0], "deepspeed")
        reader.state("train.offload", sharding[1], "deepspeed")
        reader.require("deepspeed", "deepspeed")
    elif reader.word("fsdp") not in ("", "false"):
        reader.state("train.strategy", "fsdp", "fsdp")
        reader.assume_all({"model.load": "rank0", "train.fsdp_version": 2})
    elif not deepspeed.follow(reader, "deepspeed"):
        reader.assume("train.strategy", "ddp")
        reader.read("model.device_map", "device_map")
        reader.rules.append(_spread_over_spare_gpus)
    reader.assume_all({"train.offload": "none", "model.load": "direct"})
    reader.spell("train.strategy", preset)
    reader.spell("train.offload", preset)


def _spread_over_spare_gpus(job: Job, machine: Machine) -> dict[str, Setting]:
    """With two or more GPUs to a rank, swift divides the layers among them."""
    has_spare_gpus = len(machine.visible_gpus or ()) >= 2 * job.launch.nproc
    if job.model.device_map or job.train.strategy != "ddp" or not has_spare_gpus:
        return {}
    source = job.settings["train.strategy"].source.with_remark("with more GPUs than ranks")
    return {"model.device_map": Setting("auto", "framework", source)}
