"""verl's Hydra keys, for reinforcement learning and for its SFT trainers. Ray or torchrun starts the ranks."""

from preflight.job.dialects.toolkit import data_paths, objectives, parallelism, unmodelled, words
from preflight.job.dialects.toolkit.reader import ConfigReader, Table

PROMPT_LENGTH = RESPONSE_LENGTH = 512
MINI_BATCH = 256
TOKENS_PER_GPU = 16_384

_CLUSTER: Table = {"launch.nproc": ("trainer.n_gpus_per_node", 8), "launch.nnodes": ("trainer.nnodes", 1)}
_MODEL: Table = {
    "model.path": ("partial_pretrain path", None),
    "train.activation_checkpointing": ("enable_gradient_checkpointing", True),
    "train.activation_offload": ("enable_activation_offload", False),
}
_ROLLOUT: Table = {
    "generation.memory_fraction": ("gpu_memory_utilization", 0.5),
    "generation.sleeps": ("free_cache_engine", True),
    "generation.tensor_parallel": ("tensor_model_parallel_size", 2),
    "generation.group_size": ("n", 1),
}
_SFT: Table = {
    "train.batch_size": ("data.micro_batch_size_per_gpu", 4),
    "train.seq_len": ("data.max_length", 1024),
    "train.epochs": ("trainer.total_epochs", None),
}
_FIXED = {
    "launch.device": "cuda",
    "optimizer.name": "adamw",
    "train.attention": "flash",
    "train.sync_each_batch": True,
    "train.save": "sharded",
    "dataset.cache": "none",
}


def read(reader: ConfigReader) -> None:
    """Read the overrides of one of verl's trainers, over its config files where they are found."""
    data_paths.read_local_data(reader, "data.train_files")
    if reader.tree.has("actor_rollout_ref") or "main_ppo" in reader.tree.call.program:
        _read_reinforcement(reader)
    else:
        reader.read_table(_SFT)
        parallelism.read_degrees(reader, context="ulysses_sequence_parallel_size engine.ulysses_sequence_parallel_size")
        parallelism.read_shared_batch(reader, "data.train_batch_size", MINI_BATCH)
        _read_model(reader.section("model"))
        _read_fsdp(reader.section("engine" if reader.tree.has("engine") else "model.fsdp_config"))
    reader.assume_all(_FIXED)
    reader.cannot_change(*_FIXED, "train.strategy", "train.precision", "model.load", "optimizer.impl")


def _read_reinforcement(reader: ConfigReader) -> None:
    parallelism.read_ray_cluster(reader, _CLUSTER)
    reader.assume("loader.num_workers", 0, "one loader in Ray's driver serves all ranks")
    actor = reader.section("actor_rollout_ref.actor")
    _read_model(reader.section("actor_rollout_ref.model"))
    if actor.word("strategy") == "megatron" or actor.tree.has("megatron"):
        _read_megatron(actor.section("megatron"))
    else:
        parallelism.read_degrees(actor, context="ulysses_sequence_parallel_size")
        actor.read_choice("train.fsdp_version", "strategy", {"fsdp": 1, "fsdp2": 2}, default=1)
        _read_fsdp(actor.section("fsdp_config"))
    rollout = reader.section("actor_rollout_ref.rollout")
    rollout.read_table(_ROLLOUT)
    engine = rollout.trial().word("name") or "vllm"
    rollout.assume("generation.engine", "transformers" if engine == "hf" else "vllm")
    if engine in ("vllm", "sglang"):
        rollout.require(engine, "name")
    prompt = reader.count("data.max_prompt_length") or PROMPT_LENGTH
    objectives.read_lengths(reader, prompt, "data.max_response_length", RESPONSE_LENGTH)
    _read_batch(actor)
    _read_other_models(reader, actor)


def _read_model(model: ConfigReader) -> None:
    model.read_table(_MODEL)
    rank = next((name for name in ("lora_rank", "lora.rank") if model.count(name)), None)
    if rank:
        model.state("model.method", "lora", rank)
        model.read_table({"model.lora_rank": (rank, None), "model.lora_targets": ("target_modules", ("all-linear",))})
    model.assume("model.method", "full")
    model.spell_choices("model.method", {"lora": {"lora_rank": 32}})
    model.state_if_on("train.loss", "fused", "use_fused_kernels")
    model.spell_choices("train.loss", {"fused": {"use_fused_kernels": True}})
    model.require_if_on({"use_liger": "liger_kernel"})


def _read_fsdp(config: ConfigReader) -> None:
    """`param_offload` and `optimizer_offload` make room for the rollout, and bring everything back for the update."""
    config.assume_all({"train.strategy": "fsdp", "optimizer.impl": "foreach"})
    config.assume("model.load", "rank0", "verl's way, unless the embeddings are tied", "default")
    choices = {"fp32": "bf16-mixed", "float32": "bf16-mixed", "bf16": "bf16-true", "bfloat16": "bf16-true"}
    config.read_choice("train.precision", "model_dtype", choices, default="bf16-mixed")
    if config.count("fsdp_size"):
        config.read_table({"train.shard_group": ("fsdp_size", None)})
    config.read("train.reshard", "reshard_after_forward")
    config.state_if_on("train.offload", "all", "offload_policy", "offload_params")
    config.assume("train.offload", "none")
    config.cannot_change("train.offload")
    config.leave_out(unmodelled.STATE_PARKED, config.switch("optimizer_offload"))


def _read_megatron(config: ConfigReader) -> None:
    degrees = {kind: f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")}
    parallelism.read_degrees(config, context="context_parallel_size", **degrees)
    config.read("train.sequence_parallel", "sequence_parallel", default=True)
    config.assume_all({"train.strategy": "zero1", "optimizer.impl": "fused"})
    config.read("train.precision", "dtype", default="bf16-mixed", convert=words.precision)
    config.leave_out(unmodelled.STATE_PARKED, config.switch("optimizer_offload"))


def _read_batch(actor: ConfigReader) -> None:
    if actor.switch("use_dynamic_bsz"):
        objectives.read_token_budget(actor, "use_dynamic_bsz", "ppo_max_token_len_per_gpu", TOKENS_PER_GPU)
        return
    actor.read_table({"train.batch_size": ("ppo_micro_batch_size_per_gpu", None)})
    if whole := actor.count("ppo_micro_batch_size"):  # the older key counts all ranks
        actor.state("train.batch_size", whole, "ppo_micro_batch_size")
        actor.revise("train.batch_size", lambda job, _: max(1, whole // job.parallelism.data))
        actor.spell("train.batch_size", lambda size, job: {"ppo_micro_batch_size": size * job.parallelism.data})
    samples = (actor.count("ppo_mini_batch_size") or MINI_BATCH) * (actor.value("generation.group_size") or 1)
    actor.state("train.global_batch_size", samples, "ppo_mini_batch_size", "framework")
    actor.spell("train.grad_accum", lambda steps, job: {})  # it follows from the mini-batch


def _read_other_models(reader: ConfigReader, actor: ConfigReader) -> None:
    estimator = "algorithm.adv_estimator"
    has_critic = reader.switch("critic.enable")
    if has_critic is None:
        has_critic = reader.word(estimator) in ("", "gae")
    reader.state("train.objective", "ppo" if has_critic else "grpo", estimator)
    if has_critic:
        reader.read("models.critic", "critic.model.path", default="same")
    if reader.switch("reward_model.enable"):
        reader.read("models.reward", "reward_model.model.path")
    penalizes_drift = actor.switch("use_kl_loss") or reader.switch("algorithm.use_kl_in_reward")
    is_apart = penalizes_drift and reader.value("model.method") == "full"  # with adapters off, the actor is its own
    reader.assume("models.reference", "same" if is_apart else "none")
    reader.assume("models.offload", True)
