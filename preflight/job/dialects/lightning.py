"""The arguments of Lightning's Trainer, as LightningCLI and others save them. The rest is the user's own."""

import re
from typing import Any

from preflight.inputs import scalars
from preflight.job.dialects import fsdp, guessing, own
from preflight.job.dialects.recognise import is_lightning_cli
from preflight.job.dialects.toolkit import optimizers, schedule, unmodelled, words
from preflight.job.dialects.toolkit.reader import Changes, ConfigReader
from preflight.records.job import Job
from preflight.records.settings import Origin, Unmodelled

_UNUSUAL_PRECISIONS = {
    "64": ("fp32", unmodelled.FP64),
    "64true": ("fp32", unmodelled.FP64),
    "transformerengine": ("bf16-true", unmodelled.FP8),
    "transformerenginefloat16": ("fp16-true", unmodelled.FP8),
}
_MODEL_PARALLEL = Unmodelled("ModelParallelStrategy, whose plan is in the code", 0.125, 1.0)


def read(reader: ConfigReader) -> None:
    """Read the `trainer` section, and guess the rest."""
    tree = reader.tree
    if tree.has("_target_"):  # a file of Hydra's `trainer` group, alone
        read_trainer(reader, "default")
        guessing.guess(reader)
        return
    # Only where the file builds the Trainer is an absent key known to take Lightning's default.
    is_whole = is_lightning_cli(tree) or tree.has("trainer._target_")
    read_trainer(reader.section("trainer"), "framework" if is_whole else "default")
    if tree.has("optimizer.class_path"):
        optimizers.read_optimizer(reader, "optimizer.class_path")
    own.read_keys(reader)


def read_trainer(trainer: ConfigReader, origin: Origin) -> None:
    """Read the Trainer's arguments from their section. `origin` is that of the defaults."""
    trainer.read("train.grad_accum", "accumulate_grad_batches")
    trainer.spell_as("train.grad_accum", "accumulate_grad_batches")
    trainer.read_table({"launch.nnodes": ("num_nodes", None), "train.output_dir": ("default_root_dir", None)})
    trainer.read("train.epochs", "max_epochs", convert=words.epochs)
    schedule.read_steps(trainer, "max_steps")
    _read_devices(trainer)
    read_precision(trainer, "precision")
    read_strategy(trainer, "strategy")
    defaults = {"train.grad_accum": 1, "launch.device": "auto", "launch.nproc": "auto", "train.strategy": "ddp"}
    defaults["train.offload"] = "none"
    for key, value in defaults.items():
        trainer.assume(key, value, "Lightning's default", origin)
    if origin == "framework":
        trainer.assume("train.precision", "fp32", "Lightning's default")
    if trainer.value("train.precision") == "fp16-mixed" and trainer.value("train.strategy") == "ddp":
        trainer.state("train.grad_scaler", True, "precision")
    trainer.assume("train.sync_each_batch", True, "Lightning's default")


def _read_devices(trainer: ConfigReader) -> None:
    """Lightning 1 has `gpus`, and a strategy's name under `accelerator`."""
    words.read_device(trainer, "accelerator")
    if trainer.tree.first("devices") or not trainer.tree.first("gpus"):
        words.read_devices(trainer, "devices")
    elif trainer.word("gpus") == "0" and not isinstance(trainer.tree.get("gpus"), list):
        trainer.state("launch.device", "cpu", "gpus")
    else:
        words.read_devices(trainer, "gpus")
        trainer.state("launch.device", "cuda", "gpus")


def read_precision(reader: ConfigReader, name: str) -> None:
    """Read one of Lightning's precisions."""
    precision, part = _UNUSUAL_PRECISIONS.get(words.bare(reader.text(name)), (None, None))
    if precision and part:
        reader.state("train.precision", precision, name)
        reader.unmodelled.append(part)
    else:
        reader.read("train.precision", name, convert=words.precision)
    reader.spell_as("train.precision", name, words.LIGHTNING_PRECISIONS)


def read_strategy(reader: ConfigReader, name: str) -> None:
    """Read a registered name such as `deepspeed_stage_2_offload`, or a class with its arguments."""
    named_by = reader.tree.first(name, *(f"{name}.{key}" for key in ("class_path", "_target_", "target")))
    arguments = reader.on(reader.tree.section(f"{name}.params" if reader.tree.has(f"{name}.params") else name))
    word = words.bare(reader.text(named_by)) if named_by else ""

    def changes(_: Any, job: Job) -> Changes | None:
        strategy = _registered(job.train.strategy, job.train.offload)
        return {name: strategy} if strategy else None

    reader.spell("train.strategy", changes)
    reader.spell("train.offload", changes)
    if not named_by:
        return
    if "deepspeed" in word:
        reader.require("deepspeed", named_by)
        stage = re.search(r"stage([123])", word)
        number = int(stage[1]) if stage else arguments.number("stage")
        reader.state("train.strategy", "ddp" if number == 0 else f"zero{number if number in (1, 3) else 2}", named_by)
        if "offload" in word or arguments.first_on("offload_optimizer", "offload_parameters"):
            moves_weights = number == 3 and ("offload" in word or arguments.switch("offload_parameters"))
            reader.state("train.offload", "all" if moves_weights else "optimizer", named_by)
        reader.leave_out(unmodelled.NVME_OFFLOAD, "nvme" in word)
        reader.leave_out(unmodelled.UNREAD_DEEPSPEED, arguments.tree.has("config") and arguments.tree.get("config"))
    elif "fsdp" in word:
        _read_fsdp(reader, arguments, named_by, "offload" in word)
    elif word.startswith("ddpsharded"):
        reader.state("train.strategy", "zero2", named_by, "guessed")
    elif re.fullmatch(r"auto|single.*|ddp.*", word):
        reader.state("train.strategy", "ddp", named_by)
        if start := re.search("spawn|fork|notebook", word + arguments.word("start_method")):
            reader.state("launch.start_method", start[0].replace("notebook", "fork"), named_by)
    else:
        reader.unread |= {"train.strategy", "train.offload"}
        unknown = Unmodelled(f"the strategy {scalars.shown(reader.text(named_by))}, counted as DDP", 0.125, 1.0)
        reader.leave_out(_MODEL_PARALLEL if "modelparallel" in word else unknown, word)


def _read_fsdp(reader: ConfigReader, arguments: ConfigReader, name: str, offloads: bool) -> None:
    reader.state("train.strategy", "fsdp", name)
    fsdp.read_mode(arguments, arguments.word("sharding_strategy"), "sharding_strategy")
    if offloads or arguments.first_on("cpu_offload", "cpu_offload.offload_params"):
        reader.state("train.offload", "all", name)
    if policy := arguments.tree.first("activation_checkpointing_policy", "activation_checkpointing"):
        arguments.state("train.activation_checkpointing", True, policy)
    arguments.read_choice("train.save", "state_dict_type", {"full": "gathered", "sharded": "sharded"}, "gathered")


def _registered(strategy: str, offload: str) -> str | None:
    name = f"deepspeed_stage_{strategy[-1]}" if strategy.startswith("zero") else strategy
    if offload == "none":
        return name
    return {
        ("fsdp", "all"): "fsdp_cpu_offload",
        ("zero2", "optimizer"): f"{name}_offload",
        ("zero3", "all"): f"{name}_offload",
    }.get((strategy, offload))
