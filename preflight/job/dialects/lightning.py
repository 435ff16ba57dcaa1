"""The arguments of Lightning's Trainer, as LightningCLI and others save them. The rest is the user's own."""

import re
from typing import Any

from preflight.inputs import scalars
from preflight.job.dialects import own
from preflight.job.dialects.recognise import is_lightning_cli
from preflight.job.dialects.toolkit import unmodelled, words
from preflight.job.dialects.toolkit.draft import Changes, Draft
from preflight.records.job import Job
from preflight.records.spec import Origin, Unmodelled

_UNUSUAL_PRECISIONS = {
    "64": ("fp32", unmodelled.FP64),
    "64true": ("fp32", unmodelled.FP64),
    "transformerengine": ("bf16-true", unmodelled.FP8),
    "transformerenginefloat16": ("fp16-true", unmodelled.FP8),
}
_MODEL_PARALLEL = Unmodelled("ModelParallelStrategy, whose plan is in the code", 0.125, 1.0)


def read(draft: Draft) -> None:
    tree = draft.tree
    # Only where the file builds the Trainer is an absent key known to take Lightning's default.
    is_whole = is_lightning_cli(tree) or tree.has("trainer._target_")
    read_trainer(draft.on(tree.section("trainer")), "framework" if is_whole else "default")
    if tree.has("optimizer.class_path"):
        words.read_optimizer(draft, "optimizer.class_path")
    own.read_keys(draft)


def read_trainer(trainer: Draft, origin: Origin) -> None:
    """`trainer` reads the section. `origin` is that of the defaults."""
    trainer.read("train.grad_accum", "accumulate_grad_batches")
    trainer.spell_as("train.grad_accum", "accumulate_grad_batches")
    trainer.read_table({"launch.nnodes": ("num_nodes", None), "train.output_dir": ("default_root_dir", None)})
    trainer.read("train.epochs", "max_epochs", convert=words.epochs)
    _read_devices(trainer)
    read_precision(trainer, "precision")
    read_strategy(trainer, "strategy")
    defaults = {"train.grad_accum": 1, "launch.device": "auto", "launch.nproc": "auto", "train.strategy": "ddp"}
    for key, value in defaults.items():
        trainer.assume(key, value, "Lightning's default", origin)
    if origin == "framework":
        trainer.assume("train.precision", "fp32", "Lightning's default")
    trainer.assume("train.sync_each_batch", True, "Lightning's default")


def _read_devices(trainer: Draft) -> None:
    """Lightning 1 has `gpus`, and a strategy's name under `accelerator`."""
    words.read_device(trainer, "accelerator")
    if trainer.tree.first("devices") or not trainer.tree.first("gpus"):
        words.read_devices(trainer, "devices")
    elif trainer.word("gpus") == "0" and not isinstance(trainer.tree.get("gpus"), list):
        trainer.state("launch.device", "cpu", "gpus")
    else:
        words.read_devices(trainer, "gpus")
        trainer.state("launch.device", "cuda", "gpus")


def read_precision(draft: Draft, name: str) -> None:
    precision, part = _UNUSUAL_PRECISIONS.get(words.bare(draft.text(name)), (None, None))
    if precision and part:
        draft.state("train.precision", precision, name)
        draft.unmodelled.append(part)
    else:
        draft.read("train.precision", name, convert=words.precision)
    draft.spell_as("train.precision", name, words.LIGHTNING_PRECISIONS)


def read_strategy(draft: Draft, name: str) -> None:
    """A registered name such as `deepspeed_stage_2_offload`, or a class with its arguments."""
    named_by = draft.tree.first(name, *(f"{name}.{key}" for key in ("class_path", "_target_", "target")))
    arguments = draft.on(draft.tree.section(f"{name}.params" if draft.tree.has(f"{name}.params") else name))
    word = words.bare(draft.text(named_by)) if named_by else ""

    def changes(_: Any, job: Job) -> Changes | None:
        strategy = _registered(job.train.strategy, job.train.offload)
        return {name: strategy} if strategy else None

    draft.spell("train.strategy", changes)
    draft.spell("train.offload", changes)
    if not named_by:
        return
    if "deepspeed" in word:
        stage = re.search(r"stage([123])", word)
        number = int(stage[1]) if stage else arguments.number("stage")
        draft.state("train.strategy", "ddp" if number == 0 else f"zero{number if number in (1, 3) else 2}", named_by)
        if "offload" in word or arguments.first_on("offload_optimizer", "offload_parameters"):
            moves_weights = number == 3 and ("offload" in word or arguments.switch("offload_parameters"))
            draft.state("train.offload", "all" if moves_weights else "optimizer", named_by)
        draft.leave_out(unmodelled.NVME_OFFLOAD, "nvme" in word)
        draft.leave_out(unmodelled.UNREAD_DEEPSPEED, arguments.tree.has("config") and arguments.tree.get("config"))
    elif "fsdp" in word:
        _read_fsdp(draft, arguments, named_by, "offload" in word)
    elif re.fullmatch(r"auto|single.*|ddp(?!sharded).*", word):
        draft.state("train.strategy", "ddp", named_by)
        if start := re.search("spawn|fork|notebook", word + arguments.word("start_method")):
            draft.state("launch.start_method", start[0].replace("notebook", "fork"), named_by)
    else:
        draft.unread.add("train.strategy")
        unknown = Unmodelled(f"the strategy {scalars.shown(draft.text(named_by))}, counted as DDP", 0.125, 1.0)
        draft.leave_out(_MODEL_PARALLEL if "modelparallel" in word else unknown, word)


def _read_fsdp(draft: Draft, arguments: Draft, name: str, offloads: bool) -> None:
    mode = arguments.word("sharding_strategy")
    draft.state("train.strategy", "ddp" if "no_shard" in mode else "fsdp", name)
    if offloads or arguments.first_on("cpu_offload", "cpu_offload.offload_params"):
        draft.state("train.offload", "all", name)
    if policy := arguments.tree.first("activation_checkpointing_policy", "activation_checkpointing"):
        arguments.state("train.activation_checkpointing", True, policy)
    draft.leave_out(unmodelled.UNSHARDED_WEIGHTS, "grad_op" in mode)
    draft.leave_out(unmodelled.HYBRID_SHARDING, "hybrid" in mode)


def _registered(strategy: str, offload: str) -> str | None:
    name = f"deepspeed_stage_{strategy[-1]}" if strategy.startswith("zero") else strategy
    if offload == "none":
        return name
    return {
        ("fsdp", "all"): "fsdp_cpu_offload",
        ("zero2", "optimizer"): f"{name}_offload",
        ("zero3", "all"): f"{name}_offload",
    }.get((strategy, offload))
