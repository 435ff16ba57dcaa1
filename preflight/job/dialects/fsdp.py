"""The `fsdp_config` that transformers, axolotl and accelerate share. Its keys come with or without `fsdp_`."""

from preflight.job.dialects.toolkit import unmodelled
from preflight.job.dialects.toolkit.draft import Draft

_NUMBERED = {"2": "shard_grad_op", "3": "no_shard", "4": "hybrid_shard", "5": "hybrid_shard_zero2"}


def read_section(config: Draft, options: str = "", prefix: str = "") -> None:
    """`config` reads the section, and FSDP is on. `options` are the words of the trainer's `fsdp` key."""

    def name(key: str) -> str:
        return config.tree.first(key, f"fsdp_{key}") or prefix + key

    reshard = config.word(name("reshard_after_forward"))
    mode = config.word(name("sharding_strategy")) or reshard
    mode = f"{options} {mode if mode == reshard and mode.isdigit() else _NUMBERED.get(mode, mode)}"
    if "no_shard" in mode:
        config.state("train.strategy", "ddp", name("sharding_strategy"))
    config.leave_out(unmodelled.UNSHARDED_WEIGHTS, "shard_grad_op" in mode or "zero2" in mode or reshard == "false")
    config.leave_out(unmodelled.HYBRID_SHARDING, "hybrid" in mode)

    config.state_if_on("train.activation_checkpointing", True, name("activation_checkpointing"))
    offload = name("cpu_offload") if config.tree.first("cpu_offload") else name("offload_params")
    config.state_if_on("train.offload", "all", offload)
    if "offload" not in options:
        config.spell_as("train.offload", offload, {"none": False, "all": True})
    if config.switch(name("cpu_ram_efficient_loading")):
        config.state("model.load", "rank0", name("cpu_ram_efficient_loading"), "framework")
    on_rank0 = {name("cpu_ram_efficient_loading"): True, name("sync_module_states"): True}
    config.spell_choices("model.load", {"rank0": on_rank0})
