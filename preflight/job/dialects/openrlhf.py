"""OpenRLHF's flags. Each is listed under its dotted name and under the flat one of older releases."""

from preflight.job.dialects import deepspeed, trainer
from preflight.job.dialects.toolkit import objectives, parallelism, unmodelled, words
from preflight.job.dialects.toolkit.reader import ConfigReader, Table

GLOBAL_BATCH = 128
PROMPT_LENGTH = COMPLETION_LENGTH = 1024
TOKENS_PER_GPU = 16_192

_KEYS: Table = {
    "model.path": ("model.model_name_or_path actor.model_name_or_path pretrain", None),
    "train.output_dir": ("ckpt.output_dir save_path", None),
    "train.epochs": ("train.max_epochs max_epochs", None),
    "train.ema": ("train.enable_ema enable_ema", None),
    "loader.num_workers": ("data.dataloader_num_workers dataloader_num_workers", 0),
}
_LORA: Table = {
    "model.lora_rank": ("ds.lora.rank lora_rank", None),
    "model.lora_dropout": ("ds.lora.dropout lora_dropout", 0.0),
    "model.lora_targets": ("ds.lora.target_modules target_modules", ("all-linear",)),
}
_RAY: Table = {
    "launch.nproc": ("actor.num_gpus_per_node actor_num_gpus_per_node", 8),
    "launch.nnodes": ("actor.num_nodes actor_num_nodes", 1),
}
_ROLLOUT: Table = {"generation.group_size": ("rollout.n_samples_per_prompt n_samples_per_prompt", 1)}
_COLOCATED: Table = {
    "generation.memory_fraction": ("vllm.gpu_memory_utilization vllm_gpu_memory_utilization", 0.95),
    "generation.sleeps": ("vllm.enable_sleep vllm_enable_sleep", False),
}
_FIXED = {"optimizer.name": "adamw", "optimizer.impl": "fused", "train.padded": False, "dataset.cache": "none"}


def read(reader: ConfigReader) -> None:
    """Read the flags of `openrlhf.cli.train_*`."""
    is_flat = reader.tree.has("pretrain")

    def flag(names: str) -> str:
        return names.split()[-1 if is_flat else 0]

    def table(rows: Table) -> Table:
        return {key: (reader.tree.first(*names.split()) or flag(names), its) for key, (names, its) in rows.items()}

    objectives.state_from_command(reader, is_sure=True)
    uses_ray = reader.value("train.objective") == "ppo"
    lengths = {"dpo": 512, "reward": 512}
    section = "actor" if uses_ray else "model"
    step: Table = {
        "train.batch_size": ("train.micro_batch_size micro_train_batch_size", 1 if uses_ray else 8),
        "train.seq_len": ("data.max_len max_len", lengths.get(reader.value("train.objective"), 2048)),
        "train.activation_checkpointing": (f"{section}.gradient_checkpointing_enable gradient_checkpointing", False),
    }
    reader.read_table(table({**_KEYS, **step}))
    parallelism.read_degrees(
        reader, tensor="ds.tensor_parallel_size ds_tensor_parallel_size", context="ds.ring_attn_size ring_attn_size"
    )
    parallelism.read_shared_batch(reader, flag("train.batch_size train_batch_size"), GLOBAL_BATCH)
    rank = flag("ds.lora.rank lora_rank")
    if reader.count(rank):
        reader.state("model.method", "lora", rank)
        reader.read_table(table(_LORA))
        reader.state_if_on("model.method", "qlora", "ds.load_in_4bit", "load_in_4bit")
    reader.assume("model.method", "full")
    reader.spell_choices("model.method", {"lora": {rank: 16}})
    trainer.read_attention(reader, flag("ds.attn_implementation attn_implementation"), default="flash")
    _read_deepspeed(reader, flag("ds.zero_stage zero_stage"), flag("ds.adam_offload adam_offload"))
    reader.read("models.reference", "ref.model_name_or_path", "ref_pretrain")
    reader.read("models.teacher", "teacher.model_name_or_path", "teacher_model")
    reader.state_if_on("models.offload", True, "ref.offload", "ref_offload", "ref_reward_offload", "teacher_offload")
    if uses_ray:
        parallelism.read_ray_cluster(reader, table(_RAY))
        reader.read_table(table(_ROLLOUT))
        _read_ray(reader, table(_COLOCATED))
    reader.assume_all(_FIXED)
    reader.cannot_change(*_FIXED, "train.precision", "train.loss", "model.load")


def _read_deepspeed(reader: ConfigReader, stage: str, offload: str) -> None:
    reader.require("deepspeed", stage)
    reader.require_if_on({"ds.use_liger_kernel": "liger_kernel", "use_liger_kernel": "liger_kernel"})
    reader.read("train.strategy", stage, default="zero2", convert=deepspeed.strategy_of)
    reader.spell_as("train.strategy", stage, deepspeed.STAGES)
    reader.state_if_on("train.offload", "optimizer", offload)
    reader.assume("train.offload", "none")
    reader.spell_as("train.offload", offload, {"none": False, "optimizer": True})
    reader.read("train.precision", "ds.param_dtype", "param_dtype", default="bf16-mixed", convert=words.precision)


def _read_ray(reader: ConfigReader, colocated: Table) -> None:
    """The job is the actor's. Other models count only where they share its GPUs."""
    reader.require("vllm", "vllm.num_engines")
    if not reader.tree.first("data.max_len", "max_len") and reader.tree.has("pretrain"):
        prompt = reader.count("prompt_max_len") or PROMPT_LENGTH
        objectives.read_lengths(reader, prompt, "generate_max_len", COMPLETION_LENGTH)
    if dynamic := reader.first_on("train.dynamic_batch_enable", "use_dynamic_batch"):
        tokens = "train.max_tokens_per_gpu" if "." in dynamic else "train_max_tokens_per_gpu"
        objectives.read_token_budget(reader, dynamic, tokens, TOKENS_PER_GPU)
    shares_all = reader.first_on("train.colocate_all", "colocate_all_models")
    has_critic = reader.word("algo.advantage.estimator", "advantage_estimator") in ("", "gae")
    if not (has_critic and shares_all):
        reader.settings["train.objective"] = reader.settings["train.objective"]._replace(value="grpo")
    if shares_all:
        reader.state("generation.engine", "vllm", shares_all)
        reader.read_table(colocated)
        rewards = ("reward.model_name_or_path", "reward_pretrain")
        reader.read("models.reward", *rewards)
        if has_critic:
            reader.read("models.critic", "critic.model_name_or_path", "critic_pretrain", *rewards, default="same")
    reader.assume("generation.engine", "server")
    coefficient = reader.word("algo.kl.init_coef", "init_kl_coef")
    shares_reference = shares_all or reader.first_on("train.colocate_actor_ref", "colocate_actor_ref")
    has_reference = shares_reference and (not coefficient or coefficient.strip("0."))
    reader.assume("models.reference", "same" if has_reference else "none")
    reader.leave_out(unmodelled.STATE_PARKED, reader.first_on("ds.enable_sleep", "deepspeed_enable_sleep"))
