"""torchtune's configs. The recipe and the number of ranks are in the `tune run` command, not in the file."""

import os
import re
from typing import Any

from preflight.job.dialects.toolkit import references, unmodelled, words
from preflight.job.dialects.toolkit.draft import Changes, Draft, Table
from preflight.records.job import Job
from preflight.records.spec import Note

_KEYS: Table = {
    "train.batch_size": ("batch_size training.batch_size", None),
    "train.grad_accum": ("gradient_accumulation_steps", 1),
    "train.seq_len": ("tokenizer.max_seq_len", None),
    "train.padded": ("dataset.packed", False),
    "train.epochs": ("epochs", None),
    "train.output_dir": ("output_dir", None),
    "train.activation_checkpointing": (
        "enable_activation_checkpointing training.enable_activation_checkpointing",
        False,
    ),
    "loader.num_workers": ("dataloader.num_workers", 0),
    "loader.pin_memory": ("dataloader.pin_memory", False),
}
_LORA: Table = {"model.lora_rank": ("lora_rank", 8), "model.lora_dropout": ("lora_dropout", 0.0)}
_8BIT = {"adamw_8bit": "AdamW8bit", "paged_adamw_8bit": "PagedAdamW8bit", "paged_adamw": "PagedAdamW"}
_CHUNKED_LOSS = "torchtune.modules.loss.LinearCrossEntropyLoss"


def read(draft: Draft) -> None:
    tree = draft.tree
    optimizer = next(filter(tree.has, ("optimizer", "training.optimizer")), None)
    if not optimizer and not tree.has("epochs", "loss", "dataset"):
        draft.does_not_train("generation, evaluation or quantization")
        return
    draft.read_table(_KEYS)
    words.read_device(draft, "device")
    _read_model(draft, "policy_model" if tree.has("policy_model") else "model")
    _read_optimizer(draft, optimizer or "optimizer")
    _read_step(draft)
    _read_sharding(draft)
    _read_unmodelled(draft)


def model_name(component: str) -> str:
    """`torchtune.models.qwen2_5.lora_qwen2_5_1_5b_base` is `qwen2.5-1.5b-base`: its package tells the family."""
    package, _, builder = component.rpartition(".")
    builder, family = re.sub(r"^q?lora_", "", builder), package.rpartition(".")[2]
    parts = (family, builder[len(family) + 1 :]) if builder.startswith(f"{family}_") else (builder,)
    return "-".join(re.sub(r"(?<=\d)_(?=\d+b?(_|$))", ".", part).replace("_", "-") for part in parts)


def _read_model(draft: Draft, section: str) -> None:
    model = draft.on(draft.tree.section(section))
    component = model.word("_component_")
    _read_files(draft, component, f"{section}._component_")
    builder = component.rpartition(".")[2]
    if re.match(r"q?lora_", builder) or model.tree.has("lora_attn_modules"):
        is_quantized = builder.startswith("qlora_") or model.switch("quantize_base")
        model.state("model.method", "qlora" if is_quantized else "lora", "_component_")
        _read_lora(model)
        model.spell_choices("model.method", {"qlora": {"quantize_base": True}})
    else:
        if component:
            model.state("model.method", "full", "_component_")
        advice = "# start from torchtune's {} config for this model"
        draft.spell_choices("model.method", {name: advice.format(name) for name in ("lora", "qlora")})
    frozen = {model.word(f"{part}_trainable") for part in ("decoder", "encoder")} & {"frozen", "false"}
    draft.leave_out(unmodelled.PARTLY_FROZEN, frozen and draft.value("model.method") == "full")
    draft.leave_out(unmodelled.VISION, "vision" in builder or model.tree.has("encoder_trainable"))


def _read_files(draft: Draft, component: str, name: str) -> None:
    """The downloaded folder where it describes the model, and otherwise the builder's name."""
    folder = draft.text("checkpointer.checkpoint_dir")
    is_stock = component.startswith("torchtune.models.") and re.search(r"\db|mini", component)
    if folder and (not is_stock or references.find(os.path.join(folder, "config.json"), draft.tree.file)):
        draft.state("model.path", folder, "checkpointer.checkpoint_dir")
    elif is_stock:
        draft.state("model.path", model_name(component), name)
        if folder and not references.find(folder, draft.tree.file, os.path.isdir):
            draft.notes.append(Note(f"{folder} does not exist yet", "fetch it with tune download, unless the job does"))


def _read_lora(model: Draft) -> None:
    model.read_table(_LORA)
    targets = model.text("lora_attn_modules").split()
    targets += ["w1", "w2", "w3"] if model.switch("apply_lora_to_mlp") else []
    targets += ["output"] if model.switch("apply_lora_to_output") else []
    if targets:
        model.state("model.lora_targets", tuple(targets), "lora_attn_modules")
    model.assume_all({"model.double_quant": True, "model.kbit_upcast": False})


def _read_optimizer(draft: Draft, section: str) -> None:
    component, fused = f"{section}._component_", f"{section}.fused"
    if words.bare(draft.text(component)) == "cpuoffloadoptimizer":
        draft.state("train.offload", "optimizer", component)
        draft.assume("optimizer.name", "adamw")
    else:
        words.read_optimizer(draft, component)
    draft.read("optimizer.momentum", f"{section}.momentum")
    draft.state_if_on("optimizer.impl", "fused", fused)
    in_backward = draft.state_if_on("optimizer.impl", "in-backward", "optimizer_in_bwd")
    draft.spell_choices("optimizer.impl", {"fused": {fused: True}})

    def other_optimizer(name: str, job: Job) -> Changes | None:
        if name not in _8BIT or job.world_size > 1:  # bitsandbytes cannot step FSDP2's shards
            return None
        return {component: f"bitsandbytes.optim.{_8BIT[name]}", fused: None}

    draft.spell("optimizer.name", other_optimizer)
    if in_backward:  # each step consumes its gradients
        draft.spell_choices("train.grad_accum", {1: {}})


def _precision(written: Any) -> str:
    return words.pure(words.number_type(written))


def _read_step(draft: Draft) -> None:
    draft.read("train.precision", "dtype", convert=_precision)
    draft.spell_choices("train.precision", {"bf16-true": {"dtype": "bf16"}, "fp32": {"dtype": "fp32"}})
    if draft.value("model.method") != "full" and (precision := draft.value("train.precision")):
        draft.assume("model.lora_dtype", words.DTYPES[precision[:4]])
    draft.state_if_on("train.compile", True, "compile", "compile.model")
    if draft.word("ac_mode") in ("selective", "full") and not draft.value("train.activation_checkpointing"):
        draft.state("train.activation_checkpointing", draft.word("ac_mode") == "full" or "selective", "ac_mode")
    if loss := draft.word("loss._component_"):
        draft.state("train.loss", "chunked" if re.search("chunked|linear", loss) else "plain", "loss._component_")
    draft.spell_choices("train.loss", {"chunked": {"loss._component_": _CHUNKED_LOSS}} if "entropy" in loss else {})
    draft.assume_all({"train.attention": "sdpa", "model.load": "mmap", "train.sync_each_batch": True})
    draft.cannot_change("train.attention", "model.load", "loader.start_method")


def _read_sharding(draft: Draft) -> None:
    draft.assume("train.strategy", "fsdp", "torchtune's way on more than one GPU")
    draft.state_if_on("train.offload", "all", "fsdp_cpu_offload", "fsdp.cpu_offload")
    draft.assume("train.offload", "none")
    draft.spell_as("train.offload", "fsdp_cpu_offload", {"none": False, "all": True})
    draft.spell("launch.nproc", lambda count, _: f"tune run --nproc_per_node {count} ...")
    draft.cannot_change("train.strategy")
    draft.leave_out(unmodelled.UNSHARDED_WEIGHTS, draft.switch("fsdp_reshard_after_forward") is False)
    draft.leave_out(unmodelled.HYBRID_SHARDING, (draft.number("data_parallel_replicate_dim") or 1) > 1)
    unmodelled.read_parallelism(draft, tensor="tensor_parallel_dim", context="context_parallel_dim")


def _read_unmodelled(draft: Draft) -> None:
    tree = draft.tree
    draft.leave_out(unmodelled.TEACHER, tree.has("teacher_model"))
    draft.leave_out(unmodelled.PREFERENCE_PAIRS, re.search("dpo|rso", words.bare(draft.text("loss._component_"))))
    draft.leave_out(unmodelled.GENERATION, tree.has("ppo_epochs", "training.ppo_epochs", "grpo_samples"))
    draft.leave_out(unmodelled.FAKE_QUANTIZATION, tree.is_section("quantizer"))
    draft.leave_out(unmodelled.ACTIVATION_OFFLOAD, draft.switch("enable_activation_offloading"))
    draft.leave_out(unmodelled.FP8, draft.switch("enable_fp8_training"))
