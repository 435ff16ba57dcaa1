"""DeepSpeed's JSON, alone or as a trainer's config names it. `"auto"` leaves a value to the trainer."""

from typing import Any

from preflight.job.dialects import guessing
from preflight.job.dialects.toolkit import dimensions, optimizers, parallelism, references, unmodelled, words
from preflight.job.dialects.toolkit.interpolation import UNKNOWN
from preflight.job.dialects.toolkit.reader import ConfigReader, is_auto
from preflight.records.errors import InputError
from preflight.records.job import Job
from preflight.records.settings import Note

STAGES = {"ddp": 0, "zero1": 1, "zero2": 2, "zero3": 3}

_BATCH = {
    "train.batch_size": "train_micro_batch_size_per_gpu",
    "train.grad_accum": "gradient_accumulation_steps",
    "train.global_batch_size": "train_batch_size",
}
_FLAGS = ("deepspeed", "deepspeed_config", "deepspeed_config_file", "ds_config")
_OPTIMIZER, _WEIGHTS = "zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device"


def read(reader: ConfigReader) -> None:
    """Read a file that is given alone."""
    read_config(reader)
    if not reader.tree.has("gradient_accumulation_steps"):
        reader.assume("train.grad_accum", 1)
    # GPT-NeoX and others keep keys of their own in the same file.
    guessing.guess(reader, ("model.path", "train.seq_len", "train.activation_checkpointing", "loader.num_workers"))
    dimensions.read_dimensions(reader, origin="guessed")
    parallelism.read_degrees(reader, tensor="model_parallel_size", pipeline="pipe_parallel_size")


def follow(reader: ConfigReader, name: str) -> bool:
    """Read the file or the section that `name` holds, over what the trainer said. False if there is none."""
    if reader.tree.is_section(name):
        read_config(reader.section(name))
        return True
    if reader.tree.get(name) in (None, False):
        return False
    reader.require("deepspeed", name)
    try:
        if path := reader.text(name):
            read_config(reader.on(references.open_tree(path, reader.scope)))
            return True
    except InputError as error:
        fix = "run from the folder where training starts, or add that file with --config"
        reader.notes.append(Note(f"{reader.tree.source(name)}: {error}", fix, "train.strategy", is_undecided=True))
    reader.unread |= {"train.strategy", "train.offload", "model.load"}
    reader.leave_out(unmodelled.UNREAD_DEEPSPEED, True)
    reader.cannot_change("train.strategy", "train.offload")
    return True


def follow_flag(reader: ConfigReader) -> None:
    """Read the config that a script of the user's own hands to DeepSpeed."""
    for name in _FLAGS:
        written = reader.tree.get(name)
        if reader.tree.has(name) and (written is UNKNOWN or str(written).endswith(".json")):
            follow(reader, name)
            return


def read_config(reader: ConfigReader) -> None:
    """Read DeepSpeed's keys."""
    reader.require("deepspeed", "zero_optimization.stage")
    for key, name in _BATCH.items():
        if reader.tree.first(name) and not is_auto(reader.tree.get(name)):
            reader.read_table({key: (name, None)})
    if "train.global_batch_size" in reader.settings and "train.batch_size" not in reader.settings:
        reader.spell("train.batch_size", lambda size, job: {})  # it follows from the other two
        reader.spell_as("train.grad_accum", _BATCH["train.grad_accum"])
    _read_zero(reader)
    _read_precision(reader)
    _read_optimizer(reader)
    parallelism.read_degrees(reader, tensor="tensor_parallel.autotp_size", context="sequence_parallel_size")
    if "train.tensor_parallel" in reader.settings:
        reader.assume("train.sequence_parallel", False)
    _read_operators(reader)


def _read_operators(reader: ConfigReader) -> None:
    """The kernels that DeepSpeed compiles when the job starts."""
    kind = {"adam": "adam", "adamw": "adam", "lamb": "lamb", "lion": "lion"}.get(reader.word("optimizer.type"))
    uses_torch = reader.switch("optimizer.params.torch_adam")
    operators = []
    if reader.value("train.offload") != "none":
        keeps_theirs = not kind and reader.switch("zero_force_ds_cpu_optimizer") is False
        if not (uses_torch or keeps_theirs):
            operators.append("cpu_lion" if kind == "lion" else "cpu_adam")
    elif kind and not uses_torch:
        operators.append(f"fused_{kind}")
    if "nvme" in (reader.word(_OPTIMIZER), reader.word(_WEIGHTS)):
        operators.append("async_io")
    if operators or reader.value("train.offload") != "none":
        reader.state("requires.operators", tuple(operators), reader.tree.first("optimizer.type") or _OPTIMIZER)


def strategy_of(stage: Any) -> str:
    """Return our name for a stage of ZeRO."""
    if (name := next((name for name, number in STAGES.items() if words.bare(stage) == str(number)), None)) is None:
        raise ValueError("0, 1, 2 or 3")
    return name


def _read_zero(reader: ConfigReader) -> None:
    reader.read("train.strategy", "zero_optimization.stage", default="ddp", convert=strategy_of)
    reader.spell_as("train.strategy", "zero_optimization.stage", STAGES)
    read_offload(reader, _OPTIMIZER, _WEIGHTS)
    if reader.value("train.strategy") != "ddp":
        reader.state_if_on("train.offload", "optimizer", "zero_optimization.cpu_offload")
    zero = reader.section("zero_optimization")
    if reader.value("train.strategy") == "zero3":
        gathers = "stage3_gather_16bit_weights_on_model_save"
        zero.state_if_on("train.save", "gathered", gathers, "gather_16bit_weights_on_model_save")
        zero.spell_as("train.save", gathers, {"sharded": False})
        if zero.count("mics_shard_size"):
            zero.read("train.shard_group", "mics_shard_size")


def read_offload(reader: ConfigReader, optimizer: str, weights: str) -> None:
    """Read the two keys that name a device. Weights leave the GPU only in stage 3, and nothing does in stage 0."""
    strategy = reader.value("train.strategy")
    devices = {optimizer: reader.word(optimizer), weights: reader.word(weights) if strategy == "zero3" else ""}
    moved = [name for name, device in devices.items() if device in ("cpu", "nvme") and strategy != "ddp"]
    if moved:
        reader.state("train.offload", "all" if weights in moved else "optimizer", moved[-1])
    else:
        reader.state("train.offload", "none", optimizer, "framework")
    reader.leave_out(unmodelled.NVME_OFFLOAD, "nvme" in devices.values())
    choices = {"none": dict.fromkeys(moved, "none"), "optimizer": {optimizer: "cpu"}}
    reader.spell_choices("train.offload", choices | {"all": {optimizer: "cpu", weights: "cpu"}})


def _read_precision(reader: ConfigReader) -> None:
    for kind, section in (("bf16", "bf16"), ("bf16", "bfloat16"), ("fp16", "fp16")):
        if reader.switch(f"{section}.enabled"):
            has_no_copy = reader.switch(f"{section}.{kind}_master_weights_and_grads")
            reader.state("train.precision", (words.pure if has_no_copy else words.mixed)(kind), f"{section}.enabled")
            reader.cannot_change("train.precision")
            return
    if not any(is_auto(reader.tree.get(f"{kind}.enabled")) for kind in ("bf16", "fp16")):
        reader.spell_choices(
            "train.precision", {f"{kind}-mixed": {f"{kind}.enabled": True} for kind in ("bf16", "fp16")}
        )


def _read_optimizer(reader: ConfigReader) -> None:
    if not (kind := reader.word("optimizer.type")):
        return
    optimizers.read_optimizer(reader, "optimizer.type")
    if kind == "adam" and reader.switch("optimizer.params.adam_w_mode") is not False:
        reader.state("optimizer.name", "adamw", "optimizer.type")
    if kind in ("adam", "adamw") and not reader.switch("optimizer.params.torch_adam"):
        reader.state("optimizer.impl", "fused", "optimizer.type", "framework")
    reader.cannot_change("optimizer.name", "optimizer.impl")


def new_config(job: Job) -> dict[str, Any]:
    """Return the least that makes a Hugging Face trainer run the job's stage and offload."""
    zero: dict[str, Any] = {"stage": STAGES[job.train.strategy]}
    if job.train.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu"}
    half = "fp16" if job.train.precision.startswith("fp16") else "bf16"
    return {"zero_optimization": zero, half: {"enabled": "auto"}} | dict.fromkeys(_BATCH.values(), "auto")
