"""The flags of OpenRLHF's `openrlhf.cli.train_*`."""

from dataclasses import replace

from preflight.job.dialects import deepspeed, trainer
from preflight.job.dialects.toolkit import data_paths, objectives, parallelism, unmodelled, words
from preflight.job.dialects.toolkit.reader import ConfigReader, Table

GLOBAL_BATCH = 128
PROMPT_LENGTH = COMPLETION_LENGTH = 1024
PAIR_LENGTH = 512
TOKENS_PER_GPU = 16_192

_KEYS: Table = {
    "train.output_dir": ("ckpt.output_dir", None),
    "train.epochs": ("train.max_epochs", None),
    "train.ema": ("train.enable_ema", None),
    "loader.num_workers": ("data.dataloader_num_workers", 0),
}
_OFFLINE: Table = {
    "model.path": ("model.model_name_or_path", None),
    "train.batch_size": ("train.micro_batch_size", 8),
    "train.activation_checkpointing": ("model.gradient_checkpointing_enable", False),
}
_ACTOR: Table = {
    "model.path": ("actor.model_name_or_path", None),
    "train.batch_size": ("train.micro_batch_size", 1),
    "train.activation_checkpointing": ("actor.gradient_checkpointing_enable", False),
    "generation.group_size": ("rollout.n_samples_per_prompt", 1),
}
_CLUSTER: Table = {"launch.nproc": ("actor.num_gpus_per_node", 8), "launch.nnodes": ("actor.num_nodes", 1)}
_COLOCATED: Table = {
    "generation.memory_fraction": ("vllm.gpu_memory_utilization", 0.95),
    "generation.tensor_parallel": ("vllm.tensor_parallel_size", 1),
    "generation.sleeps": ("vllm.enable_sleep", False),
    "models.reward": ("reward.model_name_or_path", None),
}
_LORA: Table = {
    "model.lora_rank": ("ds.lora.rank", None),
    "model.lora_dropout": ("ds.lora.dropout", 0.0),
    "model.lora_targets": ("ds.lora.target_modules", ("all-linear",)),
}
_FIXED = {"optimizer.name": "adamw", "optimizer.impl": "fused", "train.padded": False, "dataset.cache": "none"}
_OLDER_NAMES = {  # before the flags had sections
    "actor.gradient_checkpointing_enable": "gradient_checkpointing",
    "actor.model_name_or_path": "pretrain",
    "actor.num_gpus_per_node": "actor_num_gpus_per_node",
    "actor.num_nodes": "actor_num_nodes",
    "algo.advantage.estimator": "advantage_estimator",
    "algo.kl.init_coef": "init_kl_coef",
    "ckpt.output_dir": "save_path",
    "critic.model_name_or_path": "critic_pretrain",
    "data.max_len": "max_len",
    "ds.adam_offload": "adam_offload",
    "ds.attn_implementation": "attn_implementation",
    "ds.enable_sleep": "deepspeed_enable_sleep",
    "ds.load_in_4bit": "load_in_4bit",
    "ds.lora.dropout": "lora_dropout",
    "ds.lora.rank": "lora_rank",
    "ds.lora.target_modules": "target_modules",
    "ds.param_dtype": "param_dtype",
    "ds.ring_attn_size": "ring_attn_size",
    "ds.tensor_parallel_size": "ds_tensor_parallel_size",
    "ds.use_liger_kernel": "use_liger_kernel",
    "ds.zero_stage": "zero_stage",
    "model.gradient_checkpointing_enable": "gradient_checkpointing",
    "model.model_name_or_path": "pretrain",
    "ref.model_name_or_path": "ref_pretrain",
    "ref.offload": "ref_offload",
    "reward.model_name_or_path": "reward_pretrain",
    "rollout.n_samples_per_prompt": "n_samples_per_prompt",
    "train.batch_size": "train_batch_size",
    "train.colocate_actor_ref": "colocate_actor_ref",
    "train.colocate_all": "colocate_all_models",
    "train.dynamic_batch_enable": "use_dynamic_batch",
    "train.enable_ema": "enable_ema",
    "train.max_epochs": "max_epochs",
    "train.max_tokens_per_gpu": "train_max_tokens_per_gpu",
    "train.micro_batch_size": "micro_train_batch_size",
    "vllm.enable_sleep": "vllm_enable_sleep",
    "vllm.gpu_memory_utilization": "vllm_gpu_memory_utilization",
    "vllm.tensor_parallel_size": "vllm_tensor_parallel_size",
}


def read(reader: ConfigReader) -> None:
    """Read a trainer's flags. Its module's name tells the objective."""
    if reader.tree.has("pretrain"):
        reader = reader.on(replace(reader.tree, aliases=_OLDER_NAMES))
    objectives.state_from_command(reader, is_sure=True)
    objective = reader.value("train.objective")
    length = PAIR_LENGTH if objective in ("dpo", "reward") else PROMPT_LENGTH + COMPLETION_LENGTH
    reader.read_table({**_KEYS, "train.seq_len": ("data.max_len", length)})
    parallelism.read_degrees(reader, tensor="ds.tensor_parallel_size", context="ds.ring_attn_size")
    data_paths.read_local_data(reader, "data.dataset", "data.prompt_dataset", "dataset", "prompt_data")
    _read_method(reader)
    _read_deepspeed(reader)
    trainer.read_attention(reader, "ds.attn_implementation", default="flash")
    reader.read("models.reference", "ref.model_name_or_path")
    reader.read("models.teacher", "teacher_model")
    reader.state_if_on("models.offload", True, "ref.offload", "ref_reward_offload", "teacher_offload")
    if objective == "reward" and not reader.tree.first("train.micro_batch_size"):
        reader.assume("train.batch_size", 1)
    reader.read_table(_ACTOR if objective == "ppo" else _OFFLINE)
    parallelism.read_shared_batch(reader, "train.batch_size", GLOBAL_BATCH)
    if objective == "ppo":
        _read_actor(reader)
        _read_other_models(reader)
    reader.assume_all(_FIXED)
    reader.cannot_change(*_FIXED, "train.precision", "train.loss", "model.load")


def _read_method(reader: ConfigReader) -> None:
    if reader.count("ds.lora.rank"):
        reader.state("model.method", "lora", "ds.lora.rank")
        reader.read_table(_LORA)
        reader.state_if_on("model.method", "qlora", "ds.load_in_4bit")
    reader.assume("model.method", "full")
    reader.spell_choices("model.method", {"lora": {"ds.lora.rank": 16}})


def _read_deepspeed(reader: ConfigReader) -> None:
    reader.require("deepspeed", "ds.zero_stage")
    reader.require_if_on({"ds.use_liger_kernel": "liger_kernel"})
    reader.read("train.strategy", "ds.zero_stage", default="zero2", convert=deepspeed.strategy_of)
    reader.spell_as("train.strategy", "ds.zero_stage", deepspeed.STAGES)
    reader.state_if_on("train.offload", "optimizer", "ds.adam_offload")
    reader.assume("train.offload", "none")
    reader.spell_as("train.offload", "ds.adam_offload", {"none": False, "optimizer": True})
    reader.read("train.precision", "ds.param_dtype", default="bf16-mixed", convert=words.precision)


def _read_actor(reader: ConfigReader) -> None:
    parallelism.read_ray_cluster(reader, _CLUSTER)
    reader.require("vllm", "actor.model_name_or_path")
    if reader.tree.aliases and not reader.tree.first("data.max_len"):
        prompt = reader.count("prompt_max_len") or PROMPT_LENGTH
        objectives.read_lengths(reader, prompt, "generate_max_len", COMPLETION_LENGTH)
    if reader.switch("train.dynamic_batch_enable"):
        objectives.read_token_budget(reader, "train.dynamic_batch_enable", "train.max_tokens_per_gpu", TOKENS_PER_GPU)
    reader.leave_out(unmodelled.STATE_PARKED, reader.switch("ds.enable_sleep"))


def _read_other_models(reader: ConfigReader) -> None:
    """The job is the actor's, so another model counts only where it shares the actor's GPUs."""
    shares_all = reader.switch("train.colocate_all")
    if shares_all:
        reader.state("generation.engine", "vllm", "train.colocate_all")
        reader.read_table(_COLOCATED)
    reader.assume("generation.engine", "server")
    if reader.word("algo.advantage.estimator") not in ("", "gae"):
        reader.state("train.objective", "grpo", "algo.advantage.estimator")
    elif shares_all:
        reader.read("models.critic", "critic.model_name_or_path", "reward.model_name_or_path", default="same")
    else:
        reader.assume_all({"models.critic": "none", "models.reward": "none"})
    shares_reference = shares_all or reader.switch("train.colocate_actor_ref")
    has_reference = shares_reference and reader.amount("algo.kl.init_coef") != 0
    reader.assume("models.reference", "same" if has_reference else "none")
