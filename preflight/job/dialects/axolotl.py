"""axolotl's configs."""

from typing import Any

from preflight.inputs import scalars
from preflight.job.dialects import trainer
from preflight.job.dialects.toolkit import unmodelled, words
from preflight.job.dialects.toolkit.draft import Changes, Draft, Table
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
}
_LORA: Table = {
    "model.lora_rank": ("lora_r", None),
    "model.lora_dropout": ("lora_dropout", 0.0),
    "model.lora_targets": ("lora_target_modules", None),
    "model.double_quant": ("bnb_config_kwargs.bnb_4bit_use_double_quant", True),
}
_NEW_LORA = {"lora_r": 8, "lora_alpha": 16, "lora_target_modules": ["q_proj", "v_proj"]}
_TO_FSDP = {"fsdp_version": 2, "fsdp_config.auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
_LIGER = "axolotl.integrations.liger.LigerPlugin"
_GENERATES = ("grpo", "gdpo", "ebft")


def read(draft: Draft) -> None:
    draft.read_table(_KEYS)
    if (total := draft.number("batch_size")) and not draft.tree.first("gradient_accumulation_steps"):
        draft.state("train.grad_accum", max(1, total // (draft.value("train.batch_size") or 1)), "batch_size")
        draft.spell("train.grad_accum", lambda steps, _: {"gradient_accumulation_steps": steps, "batch_size": None})
    trainer.read_run(draft, "num_epochs")
    trainer.read_optimizer(draft, "optimizer")
    draft.assume_all({"launch.nproc": "auto", "train.keep_checkpoints": KEPT_CHECKPOINTS})
    if not draft.tree.first("optimizer"):
        draft.assume("optimizer.impl", "fused")
    draft.spell("launch.nproc", lambda count, job: f"axolotl train ... -- --num_processes={count * job.launch.nnodes}")
    _read_loader(draft)
    _read_adapter(draft)
    _read_step(draft)
    _read_precision(draft)
    _read_sharding(draft)
    _read_unmodelled(draft)


def _read_loader(draft: Draft) -> None:
    if not draft.tree.first("dataloader_num_workers", "dataloader_pin_memory", "dataloader_prefetch_factor"):
        draft.assume("loader.num_workers", 1, "axolotl's default: one per GPU")
        draft.assume("loader.prefetch_factor", PREFETCH_FACTOR)
        draft.revise("loader.num_workers", lambda job, _: job.world_size)
    draft.read_table(trainer.LOADER)


def _read_adapter(draft: Draft) -> None:
    if adapter := draft.word("adapter"):
        is_quantized = adapter == "qlora" or draft.switch("load_in_4bit")
        draft.state("model.method", "qlora" if is_quantized else "lora", "adapter")
        draft.read_table(_LORA)
        draft.state_if_on("model.lora_targets", ("all-linear",), "lora_target_linear")
        draft.leave_out(unmodelled.EIGHT_BIT_BASE, not is_quantized and draft.switch("load_in_8bit"))
    may_be_a_copy = draft.tree.first("lora_r", "use_lora", "use_peft")  # of its keys, by a script that adds adapters
    draft.assume("model.method", "full", origin="default" if may_be_a_copy else "framework")
    draft.assume("model.kbit_upcast", False)  # it casts back what PEFT raised
    new = {} if adapter else _NEW_LORA
    qlora = {"adapter": "qlora", "load_in_4bit": True, "load_in_8bit": None}
    draft.spell_choices("model.method", {"lora": {"adapter": "lora", **new}, "qlora": {**qlora, **new}})


def _checkpointing(written: Any) -> bool:
    return words.bare(written).startswith("offload") or scalars.boolean(written)


def _read_step(draft: Draft) -> None:
    draft.read("train.activation_checkpointing", "gradient_checkpointing", default=False, convert=_checkpointing)
    draft.spell_as("train.activation_checkpointing", "gradient_checkpointing")
    draft.state_if_on("train.attention", "eager", "eager_attention")
    draft.state_if_on("train.attention", "flash", "flash_attention", "flex_attention")
    draft.read("train.attention", "attn_implementation", default="sdpa", convert=trainer.attention)
    draft.spell_choices("train.attention", {"sdpa": {"attn_implementation": "sdpa", "eager_attention": None}})
    if not draft.state_if_on("train.padded", True, "sample_packing", "pad_to_sequence_len"):
        draft.assume("train.padded", False)

    plugins = draft.text("plugins")
    if "CutCrossEntropy" in plugins and draft.switch("cut_cross_entropy") is not False:
        draft.state("train.loss", "fused", "plugins")
    draft.state_if_on("train.loss", "chunked", "chunked_cross_entropy")
    draft.state_if_on("train.loss", "fused", "liger_fused_linear_cross_entropy", "cut_cross_entropy")
    draft.assume("train.loss", "plain")
    liger = {"plugins": list(dict.fromkeys([*plugins.split(), _LIGER])), "liger_fused_linear_cross_entropy": True}
    draft.spell_choices("train.loss", {"chunked": {"chunked_cross_entropy": True}, "fused": liger})


def _read_precision(draft: Draft) -> None:
    """`bf16` and `fp16` set the weights' type as well as autocast; `bfloat16` and `float16` only the type."""
    name = draft.first_on("bf16", "bfloat16", "fp16", "float16")
    is_auto = draft.switch("bf16") is None and name != "fp16"
    if name:
        draft.state("train.precision", words.pure(words.number_type(name)), name)
    elif is_auto:
        draft.state("train.precision", "bf16-true", "bf16", "stated" if draft.tree.first("bf16") else "framework")
        draft.revise("train.precision", lambda _, machine: words.pure(words.best_half(machine)))
    else:
        draft.state("train.precision", "fp32", "bf16")
    draft.assume("train.autocast", is_auto or name in ("bf16", "fp16"))
    draft.spell_choices("train.precision", {"bf16-true": {"bf16": True, "fp16": None}})


def _to_fsdp2(job: Job) -> Changes | None:
    """bitsandbytes cannot step FSDP2's shards; torchao's 8-bit optimizer can."""
    if job.optimizer.name.startswith("paged"):
        return None
    return {**_TO_FSDP, **({"optimizer": "adamw_torch_8bit"} if job.optimizer.name == "adamw_8bit" else {})}


def _read_sharding(draft: Draft) -> None:
    def eight_bit(name: str, job: Job) -> Changes | None:
        word = "adamw_torch_8bit" if job.train.strategy == "fsdp" else "adamw_bnb_8bit"
        return {"optimizer": word} if name == "adamw_8bit" else None

    draft.spell("optimizer.name", eight_bit)
    uses_fsdp = trainer.read_sharding(draft, _to_fsdp2, config_is_enough=True)
    versions = map(draft.number, ("fsdp_version", "fsdp_config.fsdp_version", "fsdp_config.version"))
    is_fsdp1 = uses_fsdp and 2 not in versions  # its own FSDP2 set-up adds no fp32 copy
    trainer.upcast_when(draft, lambda job: is_fsdp1 or job.train.strategy.startswith("zero"))
    draft.assume_all({"train.strategy": "ddp", "train.offload": "none"})
    if "model.load" not in draft.settings:
        draft.assume("model.load", "direct")
        draft.revise("model.load", lambda job, _: "direct" if job.train.strategy in ("ddp", "zero3") else "mmap")


def _read_unmodelled(draft: Draft) -> None:
    tree, rl = draft.tree, draft.word("rl")
    draft.leave_out(unmodelled.GENERATION if rl in _GENERATES else unmodelled.PREFERENCE_PAIRS, rl not in ("", "false"))
    draft.leave_out(unmodelled.REWARD_MODEL, draft.first_on("reward_model", "process_reward_model"))
    draft.leave_out(unmodelled.VISION, tree.first("processor_type"))
    draft.leave_out(
        unmodelled.PARTLY_FROZEN, tree.first("unfrozen_parameters", "lisa_n_layers", "spectrum_top_fraction")
    )
    draft.leave_out(unmodelled.SAVED_MODULES, tree.first("adapter") and tree.first("lora_modules_to_save"))
    offloads = draft.word("activation_offloading") not in ("", "false") or "offload" in draft.word(
        "gradient_checkpointing"
    )
    draft.leave_out(unmodelled.ACTIVATION_OFFLOAD, offloads or draft.switch("tiled_mlp"))
    experts = draft.switch("quantize_moe_experts") or tree.first("model_quantization_config")
    draft.leave_out(unmodelled.EXPERTS_ELSEWHERE, experts)
    draft.leave_out(unmodelled.FAKE_QUANTIZATION, tree.is_section("qat"))
    draft.leave_out(unmodelled.FP8, draft.switch("fp8"))
    kinds = ("tensor", "context", "expert")
    degrees = {kind: f"{kind}_parallel_size" for kind in kinds}
    unmodelled.read_parallelism(draft, **degrees, sequence="sequence_parallel_degree")
    draft.leave_out(unmodelled.HYBRID_SHARDING, (draft.number("dp_replicate_size") or 1) > 1)
