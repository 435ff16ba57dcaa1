"""The file that `accelerate config` writes. It describes the launch; the model is in another."""

from collections.abc import Mapping
from typing import Any

from preflight.job.dialects import deepspeed, fsdp
from preflight.job.dialects.toolkit import parallelism, unmodelled, words
from preflight.job.dialects.toolkit.reader import ConfigReader
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.settings import Setting

UNSHARDED = {"train.strategy": "ddp", "train.offload": "none"}
_TO_FSDP = {
    "distributed_type": "FSDP",
    "fsdp_config.fsdp_version": 2,
    "fsdp_config.fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
}


def read(reader: ConfigReader) -> None:
    """Read the ranks, the sharding and the precision."""
    kind = reader.word("distributed_type")
    _read_ranks(reader, kind)
    if kind == "fsdp":
        _read_fsdp(reader)
    elif kind == "deepspeed":
        _read_deepspeed(reader)
    elif kind == "megatron_lm":
        section = reader.section("megatron_lm_config")
        parallelism.read_degrees(section, tensor="megatron_lm_tp_degree", pipeline="megatron_lm_pp_degree")
    else:  # the trainer's own arguments may still shard the model
        reader.state("train.strategy", "ddp", "distributed_type", "framework")
        reader.state("train.offload", "none", "distributed_type", "framework")
    degrees = reader.section("parallelism_config")
    prefix = "parallelism_config_"
    parallelism.read_degrees(degrees, tensor=f"{prefix}tp_size", context=f"{prefix}cp_size {prefix}sp_size")
    parallelism.read_replicas(degrees, f"{prefix}dp_replicate_size")
    _read_precision(reader, is_sharded=kind in ("fsdp", "deepspeed"))
    if reader.word("dynamo_config.dynamo_backend") not in ("", "no", "false"):
        reader.state("train.compile", True, "dynamo_config.dynamo_backend")


def _read_ranks(reader: ConfigReader, kind: str) -> None:
    """`num_processes` counts the ranks of all machines."""
    reader.read_table({"launch.nnodes": ("num_machines", None), "launch.master_port": ("main_process_port", None)})
    nodes = reader.value("launch.nnodes") or 1
    if kind in ("no", "false"):  # YAML reads a bare NO as false
        reader.state("launch.nproc", 1, "distributed_type")
    elif (total := reader.number("num_processes") or 0) > 0:
        reader.state("launch.nproc", max(1, total // nodes), "num_processes")
    elif not reader.tree.first("num_processes") or total < 0:
        reader.assume("launch.nproc", "auto")
    reader.spell("launch.nproc", lambda count, job: {"num_processes": count * job.launch.nnodes})
    if nodes > 1:
        reader.read("launch.master_addr", "main_process_ip")
        reader.read("launch.node_rank", "machine_rank")
    if kind == "multi_cpu":
        reader.state("launch.device", "cpu", "distributed_type")
    elif not reader.state_if_on("launch.device", "cpu", "use_cpu") and kind not in ("multi_gpu", "fsdp", "deepspeed"):
        reader.assume("launch.device", "auto")
    if (ids := reader.word("gpu_ids")) not in ("", "all"):
        visible = ",".join(ids.strip("[]").replace(",", " ").split())
        reader.state("launch.env", {"CUDA_VISIBLE_DEVICES": visible}, "gpu_ids")


def _read_fsdp(reader: ConfigReader) -> None:
    reader.state("train.strategy", "fsdp", "distributed_type")
    reader.spell_choices("train.strategy", {"fsdp": _TO_FSDP})
    section = reader.section("fsdp_config")
    fsdp.read_section(section, prefix="fsdp_")
    reader.assume_all({"train.offload": "none", "train.fsdp_version": 1})
    if not section.tree.first("fsdp_cpu_ram_efficient_loading"):
        reader.assume("model.load", "rank0", "accelerate's default, for a transformers model", "default")


def _read_deepspeed(reader: ConfigReader) -> None:
    section = reader.section("deepspeed_config")
    reader.require("deepspeed", "distributed_type")
    if not deepspeed.follow(section, "deepspeed_config_file"):
        section.read("train.strategy", "zero_stage", default="zero2", convert=deepspeed.strategy_of)
        section.spell_as("train.strategy", "zero_stage", deepspeed.STAGES)
        deepspeed.read_offload(section, "offload_optimizer_device", "offload_param_device")
        if (steps := section.number("gradient_accumulation_steps") or 0) > 0:  # the trainer's own value wins
            section.state("train.grad_accum", steps, "gradient_accumulation_steps", "framework")
        section.state_if_on("train.save", "gathered", "zero3_save_16bit_model")
    if reader.value("train.strategy") == "zero3" and section.switch("zero3_init_flag") is not False:
        section.state("model.load", "direct", "zero3_init_flag", "framework")
    elif reader.value("train.strategy") == "zero3":  # unless the script calls `zero.Init` itself
        section.state("model.whole_on_gpu", True, "zero3_init_flag", "guessed")
        section.spell_as("model.whole_on_gpu", "zero3_init_flag", {False: True})


def _half(written: Any) -> str | None:
    word = words.bare(written)
    if word not in ("no", "false", "bf16", "fp16", "fp8"):
        raise ValueError("no, bf16, fp16 or fp8")
    return {"bf16": "bf16-mixed", "fp16": "fp16-mixed", "fp8": "bf16-mixed"}.get(word)


def _read_precision(reader: ConfigReader, is_sharded: bool) -> None:
    """FSDP and DeepSpeed add fp32 copies. Otherwise it is only autocast, over whatever weights the script loads."""
    asked = reader.trial()
    asked.read("train.precision", "mixed_precision", convert=_half)
    reader.notes += asked.notes
    if not (setting := asked.settings.get("train.precision")) or "train.precision" in reader.settings:
        return
    reader.leave_out(unmodelled.FP8, reader.word("mixed_precision") == "fp8")
    if is_sharded:
        reader.settings["train.precision"] = setting
        reader.cannot_change("train.precision")
        return

    def under_autocast(job: Job, machine: Machine) -> dict[str, Setting]:
        if job.train.precision != "fp32" or job.origin("train.precision") == "stated":
            return {}
        return {"train.precision": setting._replace(origin=job.origin("train.precision"))}

    reader.state("train.autocast", True, "mixed_precision")
    if setting.value == "fp16-mixed":
        reader.state("train.grad_scaler", True, "mixed_precision")
    reader.rules.append(under_autocast)


def assume_unless_configured(reader: ConfigReader, values: Mapping[str, Any]) -> None:
    """Assume a script's defaults that accelerate's own config would replace. They are guesses if we may not see it."""
    open_keys = [key for key in values if key not in reader.settings]
    reader.assume_all(values)
    assumed = {key: reader.settings[key] for key in open_keys if key in reader.settings}
    is_local = reader.scope.is_local

    def doubt(job: Job, machine: Machine) -> dict[str, Setting]:
        launcher = job.launch.launcher
        if launcher is not None and (launcher != "accelerate" or is_local):
            return {}
        unsettled = {key: own for key, own in assumed.items() if job.settings[key] == own}
        if job.origin("train.autocast") == "stated":  # by accelerate's `mixed_precision`
            unsettled.pop("train.precision", None)
        return {key: own._replace(origin="guessed") for key, own in unsettled.items()}

    reader.rules.append(doubt)
