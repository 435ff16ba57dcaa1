"""torchtune's configs. The recipe and the number of ranks are in the `tune run` command, not in the file."""

import os
import re

from preflight.job.dialects.toolkit import data_paths, objectives, optimizers, parallelism, unmodelled, words
from preflight.job.dialects.toolkit.reader import Changes, ConfigReader, Table
from preflight.records.job import Job
from preflight.records.settings import Note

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
_FIXED = {
    "train.attention": "sdpa",
    "model.load": "mmap",
    "train.sync_each_batch": True,
    "train.save": "gathered",
    "train.fsdp_version": 2,
    "dataset.cache": "none",
}
_PARTS = {"language": "decoder_trainable", "vision": "encoder_trainable", "projector": "fusion_trainable"}
_8BIT = {"adamw_8bit": "AdamW8bit", "paged_adamw_8bit": "PagedAdamW8bit", "paged_adamw": "PagedAdamW"}
_CHUNKED_LOSS = "torchtune.modules.loss.LinearCrossEntropyLoss"


def read(reader: ConfigReader) -> None:
    """Read a recipe's config."""
    tree = reader.tree
    optimizer = next(filter(tree.has, ("optimizer", "training.optimizer")), None)
    if not optimizer and not tree.has("epochs", "loss", "dataset"):
        reader.does_not_train("generation, evaluation or quantization")
        return
    reader.read_table(_KEYS)
    words.read_device(reader, "device")
    _read_model(reader, "policy_model" if tree.has("policy_model") else "model")
    _read_optimizer(reader, optimizer or "optimizer")
    if reader.word("dataset.source") in ("json", "csv", "text", "parquet"):  # else they are files on the Hub
        data_paths.read_local_data(reader, "dataset.data_files")
    _read_step(reader)
    _read_sharding(reader)
    _read_objective(reader)
    reader.leave_out(unmodelled.FAKE_QUANTIZATION, tree.is_section("quantizer"))
    reader.leave_out(unmodelled.FP8, reader.switch("enable_fp8_training"))


def model_name(component: str) -> str:
    """Return a builder's model: `torchtune.models.qwen2_5.lora_qwen2_5_1_5b_base` is `qwen2.5-1.5b-base`."""
    package, _, builder = component.rpartition(".")
    builder, family = re.sub(r"^q?lora_", "", builder), package.rpartition(".")[2]
    parts = (family, builder[len(family) + 1 :]) if builder.startswith(f"{family}_") else (builder,)
    return "-".join(re.sub(r"(?<=\d)_(?=\d+b?(_|$))", ".", part).replace("_", "-") for part in parts)


def _read_model(reader: ConfigReader, section: str) -> None:
    model = reader.section(section)
    component = model.word("_component_")
    _read_files(reader, component, f"{section}._component_")
    builder = component.rpartition(".")[2]
    if re.match(r"q?lora_", builder) or model.tree.has("lora_attn_modules"):
        is_quantized = builder.startswith("qlora_") or model.switch("quantize_base")
        model.state("model.method", "qlora" if is_quantized else "lora", "_component_")
        _read_lora(model)
        if is_quantized:
            model.require("torchao", "_component_")
        model.spell_choices("model.method", {"qlora": {"quantize_base": True}})
    else:
        if component:
            model.state("model.method", "full", "_component_")
        advice = "# start from torchtune's {} config for this model"
        reader.spell_choices("model.method", {name: advice.format(name) for name in ("lora", "qlora")})
    frozen = [part for part, name in _PARTS.items() if model.word(name) in ("frozen", "false")]
    if frozen:
        model.state("model.frozen", tuple(frozen), _PARTS[frozen[0]])
    elif "llama4" in builder and not model.tree.has("encoder_trainable"):
        model.assume("model.frozen", ("vision",))


def _read_files(reader: ConfigReader, component: str, name: str) -> None:
    """The downloaded folder where it describes the model, and otherwise the builder's name."""
    folder = reader.text("checkpointer.checkpoint_dir")
    is_stock = component.startswith("torchtune.models.") and re.search(r"\db|mini", component)
    if folder and (not is_stock or reader.scope.find(os.path.join(folder, "config.json"))):
        reader.state("model.path", folder, "checkpointer.checkpoint_dir")
    elif is_stock:
        reader.state("model.path", model_name(component), name)
        if folder and not reader.scope.find_folder(folder):
            fix = "fetch it with tune download, unless the job does"
            reader.notes.append(Note(f"{folder} does not exist yet", fix, is_undecided=True))


def _read_lora(model: ConfigReader) -> None:
    model.read_table(_LORA)
    targets = model.text("lora_attn_modules").split()
    targets += ["w1", "w2", "w3"] if model.switch("apply_lora_to_mlp") else []
    targets += ["output"] if model.switch("apply_lora_to_output") else []
    if targets:
        model.state("model.lora_targets", tuple(targets), "lora_attn_modules")
    model.assume_all({"model.double_quant": True, "model.kbit_upcast": False})


def _read_optimizer(reader: ConfigReader, section: str) -> None:
    component, fused = f"{section}._component_", f"{section}.fused"
    if words.bare(reader.text(component)) == "cpuoffloadoptimizer":
        reader.state("train.offload", "optimizer", component)
        reader.assume("optimizer.name", "adamw")
    else:
        optimizers.read_optimizer(reader, component)
    reader.read("optimizer.momentum", f"{section}.momentum")
    reader.state_if_on("optimizer.impl", "fused", fused)
    in_backward = reader.state_if_on("optimizer.impl", "in-backward", "optimizer_in_bwd")
    reader.spell_choices("optimizer.impl", {"fused": {fused: True}})

    def other_optimizer(name: str, job: Job) -> Changes | None:
        if name not in _8BIT or job.world_size > 1:  # bitsandbytes cannot step FSDP2's shards
            return None
        return {component: f"bitsandbytes.optim.{_8BIT[name]}", fused: None}

    reader.spell("optimizer.name", other_optimizer)
    if in_backward:  # each step consumes its gradients
        reader.spell_choices("train.grad_accum", {1: {}})


def _read_step(reader: ConfigReader) -> None:
    reader.read("train.precision", "dtype", convert=words.pure_type)
    reader.spell_choices("train.precision", {"bf16-true": {"dtype": "bf16"}, "fp32": {"dtype": "fp32"}})
    if reader.value("model.method") != "full" and (precision := reader.value("train.precision")):
        reader.assume("model.lora_dtype", words.DTYPES[precision[:4]])
    reader.state_if_on("train.compile", True, "compile", "compile.model")
    if reader.word("ac_mode") in ("selective", "full") and not reader.value("train.activation_checkpointing"):
        reader.state("train.activation_checkpointing", reader.word("ac_mode") == "full" or "selective", "ac_mode")
    if loss := reader.word("loss._component_"):
        reader.state("train.loss", "chunked" if re.search("chunked|linear", loss) else "plain", "loss._component_")
    reader.spell_choices("train.loss", {"chunked": {"loss._component_": _CHUNKED_LOSS}} if "entropy" in loss else {})
    reader.read_table({"train.activation_offload": ("enable_activation_offloading", False)})
    if reader.count("run_val_every_n_steps"):
        reader.read_table({"train.eval_batch_size": ("batch_size_val", reader.value("train.batch_size"))})
    reader.assume_all(_FIXED)
    reader.cannot_change("train.attention", "model.load", "loader.start_method")


def _read_sharding(reader: ConfigReader) -> None:
    reader.assume("train.strategy", "fsdp", "torchtune's way on more than one GPU")
    reader.state_if_on("train.offload", "all", "fsdp_cpu_offload", "fsdp.cpu_offload")
    reader.assume("train.offload", "none")
    reader.spell_as("train.offload", "fsdp_cpu_offload", {"none": False, "all": True})
    reader.spell("launch.nproc", lambda count, _: f"tune run --nproc_per_node {count} ...")
    reader.cannot_change("train.strategy")
    reader.read("train.reshard", "fsdp_reshard_after_forward")
    parallelism.read_degrees(reader, tensor="tensor_parallel_dim", context="context_parallel_dim")
    parallelism.offer_context(reader, "context_parallel_dim")
    parallelism.read_replicas(reader, "data_parallel_replicate_dim")


def _read_objective(reader: ConfigReader) -> None:
    tree = reader.tree
    if tree.has("teacher_model"):
        reader.state("train.objective", "distill", "teacher_model")
        reader.read("models.teacher", "teacher_model._component_", convert=lambda name: model_name(str(name)))
    elif re.search("dpo|rso", words.bare(reader.text("loss._component_"))):
        reader.state("train.objective", "dpo", "loss._component_")
    elif name := tree.first("grpo_samples", "inference.group_size"):
        reader.state("train.objective", "grpo", name)
        reader.read("generation.group_size", name)
    elif name := tree.first("ppo_epochs"):
        reader.state("train.objective", "ppo", name)
        reader.read_table(
            {"train.batch_size": ("ppo_batch_size", None), "generation.batch_size": ("forward_batch_size", None)}
        )
        for key in ("models.reward", "models.critic"):
            reader.read(
                key,
                "reward_and_value_model.base_model_path",
                default="same",
                convert=lambda name: model_name(str(name)),
            )
    if reader.value("train.objective") in objectives.GENERATING and (prompt := reader.value("train.seq_len")):
        objectives.read_lengths(reader, prompt, "max_generated_tokens", 0)
