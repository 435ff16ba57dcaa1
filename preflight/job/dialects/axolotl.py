"""axolotl's configs."""

import re
from typing import Any

from preflight.inputs import scalars
from preflight.job.dialects import trainer, trl
from preflight.job.dialects.toolkit import data_paths, objectives, parallelism, unmodelled, words
from preflight.job.dialects.toolkit.reader import Changes, ConfigReader, Table
from preflight.job.dialects.toolkit.tree import MAX_LIST_SECTIONS
from preflight.records.job import Job

PREFETCH_FACTOR = 256  # what it picks when no loader key is set
KEPT_CHECKPOINTS = 4

_KEYS: Table = {
    "model.path": ("base_model", None),
    "train.batch_size": ("micro_batch_size", 1),
    "train.grad_accum": ("gradient_accumulation_steps", 1),
    "train.seq_len": ("sequence_len", 512),
    "train.compile": ("torch_compile", None),
    "train.output_dir": ("output_dir", None),
    "train.tf32": ("tf32", None),
}
_LORA: Table = {
    "model.lora_rank": ("lora_r", None),
    "model.lora_dropout": ("lora_dropout", 0.0),
    "model.lora_targets": ("lora_target_modules", None),
    "model.saved_modules": ("lora_modules_to_save", None),
    "model.double_quant": ("bnb_config_kwargs.bnb_4bit_use_double_quant", True),
}
_NEW_LORA = {"lora_r": 8, "lora_alpha": 16, "lora_target_modules": ["q_proj", "v_proj"]}
_TO_FSDP = {"fsdp_version": 2, "fsdp_config.auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
_LIGER = "axolotl.integrations.liger.LigerPlugin"
_DEQUANTIZE = "model_quantization_config_kwargs.dequantize"
_PLUGIN_PACKAGES = {"LigerPlugin": "liger_kernel", "CutCrossEntropyPlugin": "cut_cross_entropy"}


def read(reader: ConfigReader) -> None:
    """Read a config."""
    reader.read_table(_KEYS)
    if (total := reader.number("batch_size")) and not reader.tree.first("gradient_accumulation_steps"):
        reader.state("train.grad_accum", max(1, total // (reader.value("train.batch_size") or 1)), "batch_size")
        reader.spell("train.grad_accum", lambda steps, _: {"gradient_accumulation_steps": steps, "batch_size": None})
    trainer.read_run(reader, "num_epochs", default_epochs=1)
    if not reader.tree.has("save_strategy", "save_steps", "saves_per_epoch"):
        reader.settings.pop("train.save_every", None)
        reader.assume("train.saves_per_epoch", 1.0)
    trainer.read_optimizer(reader, "optimizer")
    reader.assume_all({"launch.nproc": "auto", "train.keep_checkpoints": KEPT_CHECKPOINTS})
    if not reader.tree.first("optimizer"):
        reader.assume("optimizer.impl", "fused")
    reader.spell("launch.nproc", lambda count, job: f"axolotl train ... -- --num_processes={count * job.launch.nnodes}")
    data_paths.read_local_data(reader, *(f"datasets.{number}.path" for number in range(MAX_LIST_SECTIONS)))
    _read_loader(reader)
    _read_adapter(reader)
    _read_step(reader)
    _read_precision(reader)
    _read_sharding(reader)
    _read_objective(reader)
    _read_unmodelled(reader)
    if reader.amount("val_set_size") or reader.tree.first("test_datasets"):
        reader.read_table({"train.eval_batch_size": ("eval_batch_size", reader.value("train.batch_size"))})
        if not reader.tree.first("eval_batch_size"):
            reader.revise("train.eval_batch_size", lambda job, _: job.train.batch_size)


def _read_loader(reader: ConfigReader) -> None:
    if not reader.tree.first("dataloader_num_workers", "dataloader_pin_memory", "dataloader_prefetch_factor"):
        reader.assume("loader.num_workers", 1, "axolotl's default: one per GPU")
        reader.assume("loader.prefetch_factor", PREFETCH_FACTOR)
        reader.revise("loader.num_workers", lambda job, _: job.world_size)
    reader.read_table(trainer.LOADER)


def _read_adapter(reader: ConfigReader) -> None:
    if adapter := reader.word("adapter"):
        reader.state("model.method", "qlora" if adapter == "qlora" else "lora", "adapter")
        trainer.read_bitsandbytes(reader)
        reader.read_table(_LORA)
        reader.state_if_on("model.lora_targets", ("all-linear",), "lora_target_linear")
        if re.search(r"[|(*\\]", " ".join(reader.value("model.lora_targets") or ())):  # a regular expression
            reader.state("model.lora_targets", ("all-linear",), "lora_target_modules", "guessed")
    may_be_a_copy = reader.tree.first("lora_r", "use_lora", "use_peft")  # of its keys, by a script that adds adapters
    reader.assume("model.method", "full", origin="default" if may_be_a_copy else "framework")
    reader.assume("model.kbit_upcast", False)  # it casts back what PEFT raised
    new = {} if adapter else _NEW_LORA
    qlora = {"adapter": "qlora", "load_in_4bit": True, "load_in_8bit": None}
    reader.spell_choices("model.method", {"lora": {"adapter": "lora", **new}, "qlora": {**qlora, **new}})


def _checkpointing(written: Any) -> bool:
    return words.bare(written).startswith("offload") or scalars.boolean(written)


def _read_step(reader: ConfigReader) -> None:
    reader.read("train.activation_checkpointing", "gradient_checkpointing", default=False, convert=_checkpointing)
    reader.spell_as("train.activation_checkpointing", "gradient_checkpointing")
    reader.state_if_on("train.attention", "eager", "eager_attention")
    reader.state_if_on("train.attention", "flash", "flash_attention")
    trainer.read_attention(reader, "attn_implementation", default="sdpa")
    reader.require_if_on({"xformers_attention": "xformers", "flash_attention": "flash_attn"})
    if reader.word("activation_offloading") not in ("", "false"):
        reader.state("train.activation_offload", True, "activation_offloading")
    elif "offload" in reader.trial().word("gradient_checkpointing"):
        reader.state("train.activation_offload", True, "gradient_checkpointing")
    reader.spell_as("train.activation_offload", "activation_offloading")
    reader.spell_choices("train.attention", {"sdpa": {"attn_implementation": "sdpa", "eager_attention": None}})
    if not reader.state_if_on("train.padded", True, "sample_packing", "pad_to_sequence_len"):
        reader.assume("train.padded", False)

    plugins = reader.text("plugins")
    for plugin, package in _PLUGIN_PACKAGES.items():
        if plugin in plugins:
            reader.require(package, "plugins")
    if "CutCrossEntropy" in plugins and reader.switch("cut_cross_entropy") is not False:
        reader.state("train.loss", "fused", "plugins")
    reader.state_if_on("train.loss", "chunked", "chunked_cross_entropy")
    reader.state_if_on("train.loss", "fused", "liger_fused_linear_cross_entropy", "cut_cross_entropy")
    reader.assume("train.loss", "plain")
    liger = {"plugins": list(dict.fromkeys([*plugins.split(), _LIGER])), "liger_fused_linear_cross_entropy": True}
    reader.spell_choices("train.loss", {"chunked": {"chunked_cross_entropy": True}, "fused": liger})


def _read_precision(reader: ConfigReader) -> None:
    """`bf16` and `fp16` set the weights' type as well as autocast; `bfloat16` and `float16` only the type."""
    name = reader.first_on("bf16", "bfloat16", "fp16", "float16")
    is_auto = reader.switch("bf16") is None and name != "fp16"
    if name:
        reader.state("train.precision", words.pure_type(name), name)
    elif is_auto:
        reader.state("train.precision", "bf16-true", "bf16", "stated" if reader.tree.first("bf16") else "framework")
        reader.revise("train.precision", lambda _, machine: words.pure(words.best_half(machine)))
    else:
        reader.state("train.precision", "fp32", "bf16")
    reader.assume("train.autocast", is_auto or name in ("bf16", "fp16"))
    reader.spell_choices(
        "train.precision", {"bf16-true": {"bf16": True, "fp16": None}, "fp16-true": {"fp16": True, "bf16": False}}
    )


def _to_fsdp2(job: Job) -> Changes | None:
    """bitsandbytes cannot step FSDP2's shards; torchao's 8-bit optimizer can."""
    if job.optimizer.name.startswith("paged"):
        return None
    return {**_TO_FSDP, **({"optimizer": "adamw_torch_8bit"} if job.optimizer.name == "adamw_8bit" else {})}


def _read_sharding(reader: ConfigReader) -> None:
    def eight_bit(name: str, job: Job) -> Changes | None:
        word = "adamw_torch_8bit" if job.train.strategy == "fsdp" else "adamw_bnb_8bit"
        return {"optimizer": word} if name == "adamw_8bit" else None

    if "optimizer.low_rank" not in reader.settings:
        reader.spell("optimizer.name", eight_bit)
    reader.assume("dataset.cache", "none")
    degrees = {"context": "context_parallel_size sequence_parallel_degree", "expert": "expert_parallel_size"}
    reader.assume("train.sequence_parallel", False)
    parallelism.read_degrees(reader, tensor="tensor_parallel_size", **degrees)
    parallelism.offer_context(reader, degrees["context"])
    parallelism.read_replicas(reader, "dp_replicate_size")
    uses_fsdp = trainer.read_sharding(reader, _to_fsdp2, is_axolotl=True)
    if uses_fsdp:
        reader.read("train.fsdp_version", "fsdp_version", default=1)
    is_fsdp1 = reader.value("train.fsdp_version") == 1  # its own FSDP2 set-up adds no fp32 copy
    trainer.upcast_when(reader, lambda job: is_fsdp1 or job.train.strategy.startswith("zero"))
    if "model.load" not in reader.settings:
        reader.assume("model.load", "direct")
        reader.revise("model.load", lambda job, _: "direct" if job.train.strategy in ("ddp", "zero3") else "mmap")


def _read_objective(reader: ConfigReader) -> None:
    objectives.read_objective(reader, "rl")
    reader.state_if_on("train.objective", "reward", "reward_model")
    if reader.value("train.objective") in objectives.GENERATING:
        section = reader.section("trl")
        section.read_table({"generation.group_size": ("num_generations", None)})
        if section.switch("use_vllm"):
            section.read_choice("generation.engine", "vllm_mode", {"colocate": "vllm", "server": "server"}, "server")
            reader.read_table({"generation.memory_fraction": ("vllm.gpu_memory_utilization", None)})
            reader.read("generation.tensor_parallel", "vllm.tensor_parallel_size")
        trl.read_generation_batch(section)
    reader.state_if_on("model.frozen", ("vision", "projector"), "freeze_mm_modules")


def _read_unmodelled(reader: ConfigReader) -> None:
    tree = reader.tree
    freezes = tree.first("unfrozen_parameters", "lisa_n_layers", "spectrum_top_fraction")
    reader.leave_out(unmodelled.PARTLY_FROZEN, freezes)
    reader.leave_out(unmodelled.NO_VOCABULARY_HEAD, reader.switch("process_reward_model"))
    reader.leave_out(unmodelled.TILED_MLP, reader.switch("tiled_mlp"))
    is_packed = tree.first("model_quantization_config") and not reader.switch(_DEQUANTIZE)
    reader.leave_out(unmodelled.EXPERTS_ELSEWHERE, is_packed or reader.switch("quantize_moe_experts"))
    reader.leave_out(unmodelled.FAKE_QUANTIZATION, tree.is_section("qat"))
    reader.leave_out(unmodelled.FP8, reader.switch("fp8"))
