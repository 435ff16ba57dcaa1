"""The `fsdp_config` that transformers, axolotl and accelerate share. Its keys come with or without `fsdp_`."""

from preflight.job.dialects.toolkit.reader import ConfigReader

_NUMBERED = {"2": "shard_grad_op", "3": "no_shard", "4": "hybrid_shard", "5": "hybrid_shard_zero2"}


def read_section(config: ConfigReader, options: str = "", prefix: str = "") -> None:
    """Read the section of a job that has FSDP on. `options` are the words of the trainer's `fsdp` key."""

    def name(key: str) -> str:
        return config.tree.first(key, f"fsdp_{key}") or prefix + key

    config.read("train.fsdp_version", name("version"))
    mode = config.word(name("sharding_strategy"))
    reshard = config.word(name("reshard_after_forward"))
    if mode:
        read_mode(config, f"{options} {_NUMBERED.get(mode, mode)}", name("sharding_strategy"))
    else:
        read_mode(config, f"{options} {reshard}", name("reshard_after_forward"))
    if reshard == "false":
        config.state("train.reshard", False, name("reshard_after_forward"))

    config.state_if_on("train.activation_checkpointing", True, name("activation_checkpointing"))
    offload = config.tree.first("cpu_offload") or name("offload_params")
    config.state_if_on("train.offload", "all", offload)
    if "offload" not in options:
        config.spell_as("train.offload", offload, {"none": False, "all": True})
    if config.switch(name("cpu_ram_efficient_loading")):
        config.state("model.load", "rank0", name("cpu_ram_efficient_loading"), "framework")
    on_rank0 = {name("cpu_ram_efficient_loading"): True, name("sync_module_states"): True}
    config.spell_choices("model.load", {"rank0": on_rank0})
    if saved := config.word(name("state_dict_type")):
        config.state("train.save", "gathered" if "full" in saved else "sharded", name("state_dict_type"))
    config.spell_as("train.save", name("state_dict_type"), {"sharded": "SHARDED_STATE_DICT"})


def read_mode(reader: ConfigReader, mode: str, name: str) -> None:
    """Read one of FSDP1's sharding strategies, such as `hybrid_shard`, which the key `name` holds."""
    if "no_shard" in mode:
        reader.state("train.strategy", "ddp", name)
    if "grad_op" in mode or "zero2" in mode:
        reader.state("train.reshard", False, name)
    if "hybrid" in mode:
        reader.state("train.shard_group", "node", name)
