"""The file that `accelerate config` writes. It describes the launch; the model is in another."""

from typing import Any

from preflight.job.dialects import deepspeed, fsdp
from preflight.job.dialects.toolkit import unmodelled, words
from preflight.job.dialects.toolkit.draft import Draft
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.spec import Setting

_TO_FSDP = {
    "distributed_type": "FSDP",
    "fsdp_config.fsdp_version": 2,
    "fsdp_config.fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
}


def read(draft: Draft) -> None:
    kind = draft.word("distributed_type")
    _read_ranks(draft, kind)
    if kind == "fsdp":
        _read_fsdp(draft)
    elif kind == "deepspeed":
        _read_deepspeed(draft)
    elif kind == "megatron_lm":
        section = draft.on(draft.tree.section("megatron_lm_config"))
        unmodelled.read_parallelism(section, tensor="megatron_lm_tp_degree", pipeline="megatron_lm_pp_degree")
    else:  # the trainer's own arguments may still shard the model
        draft.state("train.strategy", "ddp", "distributed_type", "framework")
    degrees = {
        kind: f"parallelism_config.parallelism_config_{kind[0]}p_size" for kind in ("tensor", "context", "sequence")
    }
    unmodelled.read_parallelism(draft, **degrees)
    _read_precision(draft, is_sharded=kind in ("fsdp", "deepspeed"))
    if draft.word("dynamo_config.dynamo_backend") not in ("", "no", "false"):
        draft.state("train.compile", True, "dynamo_config.dynamo_backend")


def _read_ranks(draft: Draft, kind: str) -> None:
    """`num_processes` counts the ranks of all machines."""
    draft.read_table({"launch.nnodes": ("num_machines", None), "launch.master_port": ("main_process_port", None)})
    nodes = draft.value("launch.nnodes") or 1
    if kind in ("no", "false"):  # YAML reads a bare NO as false
        draft.state("launch.nproc", 1, "distributed_type")
    elif (total := draft.number("num_processes") or 0) > 0:
        draft.state("launch.nproc", max(1, total // nodes), "num_processes")
    elif not draft.tree.first("num_processes") or total < 0:
        draft.assume("launch.nproc", "auto")
    draft.spell("launch.nproc", lambda count, job: {"num_processes": count * job.launch.nnodes})
    if nodes > 1:
        draft.read("launch.master_addr", "main_process_ip")
        draft.read("launch.node_rank", "machine_rank")
    if kind == "multi_cpu":
        draft.state("launch.device", "cpu", "distributed_type")
    elif not draft.state_if_on("launch.device", "cpu", "use_cpu") and kind not in ("multi_gpu", "fsdp", "deepspeed"):
        draft.assume("launch.device", "auto")
    if (ids := draft.word("gpu_ids")) not in ("", "all"):
        visible = ",".join(ids.strip("[]").replace(",", " ").split())
        draft.state("launch.env", {"CUDA_VISIBLE_DEVICES": visible}, "gpu_ids")


def _read_fsdp(draft: Draft) -> None:
    draft.state("train.strategy", "fsdp", "distributed_type")
    draft.spell_choices("train.strategy", {"fsdp": _TO_FSDP})
    section = draft.on(draft.tree.section("fsdp_config"))
    fsdp.read_section(section, prefix="fsdp_")
    if not section.tree.first("fsdp_cpu_ram_efficient_loading"):
        draft.assume("model.load", "rank0", "accelerate's default, for a transformers model", "default")


def _read_deepspeed(draft: Draft) -> None:
    section = draft.on(draft.tree.section("deepspeed_config"))
    if not deepspeed.follow(section, "deepspeed_config_file"):
        section.read("train.strategy", "zero_stage", default="zero2", convert=deepspeed.strategy_of)
        section.spell_as("train.strategy", "zero_stage", deepspeed.STAGES)
        deepspeed.read_offload(section, "offload_optimizer_device", "offload_param_device")
        if (steps := section.number("gradient_accumulation_steps") or 0) > 0:  # the trainer's own value wins
            section.state("train.grad_accum", steps, "gradient_accumulation_steps", "framework")
    if draft.value("train.strategy") == "zero3" and section.switch("zero3_init_flag") is not False:
        section.state("model.load", "direct", "zero3_init_flag", "framework")


def _half(written: Any) -> str | None:
    word = words.bare(written)
    if word not in ("no", "false", "bf16", "fp16", "fp8"):
        raise ValueError("no, bf16, fp16 or fp8")
    return {"bf16": "bf16-mixed", "fp16": "fp16-mixed", "fp8": "bf16-mixed"}.get(word)


def _read_precision(draft: Draft, is_sharded: bool) -> None:
    """FSDP and DeepSpeed add fp32 copies. Otherwise it is only autocast, over whatever weights the script loads."""
    asked = Draft(draft.tree, draft.framework, notes=draft.notes)
    asked.read("train.precision", "mixed_precision", convert=_half)
    if not (setting := asked.settings.get("train.precision")) or "train.precision" in draft.settings:
        return
    draft.leave_out(unmodelled.FP8, draft.word("mixed_precision") == "fp8")
    if is_sharded:
        draft.settings["train.precision"] = setting
        draft.cannot_change("train.precision")
        return

    def under_autocast(job: Job, machine: Machine) -> dict[str, Setting]:
        is_open = job.train.precision == "fp32" and job.origin("train.precision") != "stated"
        return {"train.precision": setting._replace(origin=job.origin("train.precision"))} if is_open else {}

    draft.state("train.autocast", True, "mixed_precision")
    draft.rules.append(under_autocast)
