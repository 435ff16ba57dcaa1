"""DeepSpeed's JSON, alone or as a trainer's config names it. `"auto"` leaves a value to the trainer."""

from typing import Any

from preflight.job.dialects import guessing
from preflight.job.dialects.toolkit import references, unmodelled, words
from preflight.job.dialects.toolkit.draft import Draft, is_auto
from preflight.records.errors import InputError
from preflight.records.job import Job
from preflight.records.spec import Note

STAGES = {"ddp": 0, "zero1": 1, "zero2": 2, "zero3": 3}

_BATCH = {
    "train.batch_size": "train_micro_batch_size_per_gpu",
    "train.grad_accum": "gradient_accumulation_steps",
    "train.global_batch_size": "train_batch_size",
}
_OPTIMIZER, _WEIGHTS = "zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device"


def read(draft: Draft) -> None:
    read_config(draft)
    if not draft.tree.has("gradient_accumulation_steps"):
        draft.assume("train.grad_accum", 1)
    # GPT-NeoX and others keep keys of their own in the same file.
    guessing.guess(draft, ("model.path", "train.seq_len", "train.activation_checkpointing", "loader.num_workers"))
    unmodelled.read_parallelism(draft, tensor="model_parallel_size", pipeline="pipe_parallel_size")


def follow(draft: Draft, name: str) -> bool:
    """Reads the file or the section that `name` holds, over what the trainer said. False if there is none."""
    if draft.tree.is_section(name):
        read_config(draft.on(draft.tree.section(name)))
        return True
    if draft.tree.get(name) in (None, False):
        return False
    try:
        if path := draft.text(name):
            read_config(draft.on(references.open_tree(path, draft.tree.file)))
            return True
    except InputError as error:
        fix = "run from the folder where training starts, or add that file with --config"
        draft.notes.append(Note(f"{draft.tree.source(name)}: {error}", fix, "train.strategy"))
    draft.unread |= {"train.strategy", "train.offload", "model.load"}
    draft.leave_out(unmodelled.UNREAD_DEEPSPEED, True)
    draft.cannot_change("train.strategy", "train.offload")
    return True


def read_config(draft: Draft) -> None:
    for key, name in _BATCH.items():
        if draft.tree.first(name) and not is_auto(draft.tree.get(name)):
            draft.read_table({key: (name, None)})
    if "train.global_batch_size" in draft.settings and "train.batch_size" not in draft.settings:
        draft.spell("train.batch_size", lambda size, job: {})  # it follows from the other two
        draft.spell_as("train.grad_accum", _BATCH["train.grad_accum"])
    _read_zero(draft)
    _read_precision(draft)
    _read_optimizer(draft)
    unmodelled.read_parallelism(draft, tensor="tensor_parallel.autotp_size", sequence="sequence_parallel_size")


def strategy_of(stage: Any) -> str:
    if (name := next((name for name, number in STAGES.items() if words.bare(stage) == str(number)), None)) is None:
        raise ValueError("0, 1, 2 or 3")
    return name


def _read_zero(draft: Draft) -> None:
    draft.read("train.strategy", "zero_optimization.stage", default="ddp", convert=strategy_of)
    draft.spell_as("train.strategy", "zero_optimization.stage", STAGES)
    read_offload(draft, _OPTIMIZER, _WEIGHTS)
    if draft.value("train.strategy") != "ddp":
        draft.state_if_on("train.offload", "optimizer", "zero_optimization.cpu_offload")


def read_offload(draft: Draft, optimizer: str, weights: str) -> None:
    """The two keys that name a device. Weights leave the GPU only in stage 3, and nothing does in stage 0."""
    strategy = draft.value("train.strategy")
    devices = {optimizer: draft.word(optimizer), weights: draft.word(weights) if strategy == "zero3" else ""}
    moved = [name for name, device in devices.items() if device in ("cpu", "nvme") and strategy != "ddp"]
    if moved:
        draft.state("train.offload", "all" if weights in moved else "optimizer", moved[-1])
    else:
        draft.state("train.offload", "none", optimizer, "framework")
    draft.leave_out(unmodelled.NVME_OFFLOAD, "nvme" in devices.values())
    choices = {"none": dict.fromkeys(moved, "none"), "optimizer": {optimizer: "cpu"}}
    draft.spell_choices("train.offload", choices | {"all": {optimizer: "cpu", weights: "cpu"}})


def _read_precision(draft: Draft) -> None:
    for kind, section in (("bf16", "bf16"), ("bf16", "bfloat16"), ("fp16", "fp16")):
        if draft.switch(f"{section}.enabled"):
            has_no_copy = draft.switch(f"{section}.{kind}_master_weights_and_grads")
            draft.state("train.precision", (words.pure if has_no_copy else words.mixed)(kind), f"{section}.enabled")
            draft.cannot_change("train.precision")
            return
    if not any(is_auto(draft.tree.get(f"{kind}.enabled")) for kind in ("bf16", "fp16")):
        draft.spell_choices(
            "train.precision", {f"{kind}-mixed": {f"{kind}.enabled": True} for kind in ("bf16", "fp16")}
        )


def _read_optimizer(draft: Draft) -> None:
    if not (kind := draft.word("optimizer.type")):
        return
    words.read_optimizer(draft, "optimizer.type")
    if kind == "adam" and draft.switch("optimizer.params.adam_w_mode") is not False:
        draft.state("optimizer.name", "adamw", "optimizer.type")
    if kind in ("adam", "adamw") and not draft.switch("optimizer.params.torch_adam"):
        draft.state("optimizer.impl", "fused", "optimizer.type", "framework")
    draft.cannot_change("optimizer.name", "optimizer.impl")


def new_config(job: Job) -> dict[str, Any]:
    """The least that makes a Hugging Face trainer run the job's stage and offload."""
    zero: dict[str, Any] = {"stage": STAGES[job.train.strategy]}
    if job.train.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu"}
    half = "fp16" if job.train.precision.startswith("fp16") else "bf16"
    return {"zero_optimization": zero, half: {"enabled": "auto"}} | dict.fromkeys(_BATCH.values(), "auto")
