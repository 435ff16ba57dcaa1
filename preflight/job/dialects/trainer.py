"""What the frameworks built on transformers' Trainer share."""

import re
from collections.abc import Callable
from typing import Any

from preflight.job.dialects import accelerate, deepspeed, fsdp
from preflight.job.dialects.toolkit import optimizers, references, schedule, unmodelled, words
from preflight.job.dialects.toolkit.reader import Changes, ConfigReader, Table
from preflight.records.errors import InputError
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.settings import Note, Setting
from preflight.records.source import Source
from preflight.records.versions import satisfies

EVAL_BATCH = 8
GALORE_RANK = 128

LOADER: Table = {
    "loader.num_workers": ("dataloader_num_workers", 0),
    "loader.prefetch_factor": ("dataloader_prefetch_factor", 2),
    "loader.pin_memory": ("dataloader_pin_memory", True),
    "loader.persistent_workers": ("dataloader_persistent_workers", False),
}
CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # renamed in 5.23; the new name wins
_ARGUMENTS: Table = {
    "train.batch_size": ("per_device_train_batch_size per_gpu_train_batch_size", 8),
    "train.grad_accum": ("gradient_accumulation_steps", 1),
    "train.compile": ("torch_compile", None),
    "train.output_dir": ("output_dir", None),
    "train.tf32": ("tf32", None),
}
_OPTIMIZERS = {"adamw": "adamw_torch", "adamw_8bit": "adamw_bnb_8bit", "paged_adamw": "paged_adamw_32bit"}
_OPTIMIZERS |= {name: name for name in ("paged_adamw_8bit", "adafactor", "sgd")}
_OPTIMIZER_PACKAGES = {"galore": "galore_torch", "apollo": "apollo_torch", r"torch_[48]bit|^ao_": "torchao"}
_ATTENTION = {"sdpa": "sdpa", "eager": "eager", "flash": "flash_attention_2"}
_ATTENTION_PACKAGES = {
    "^(flash_attention_2|flash_attn|fa2|true)$": "flash_attn",
    "/": "kernels",
    "flash_attention_3|^fa3$": "flash_attn_interface",
    "xformers": "xformers",
}
_TRACKERS = ("wandb", "tensorboard", "mlflow")


def read_arguments(reader: ConfigReader, eval_batch: int = EVAL_BATCH) -> None:
    """Read the TrainingArguments that every framework leaves as they are."""
    reader.read_table({**_ARGUMENTS, **LOADER})
    read_run(reader, "num_train_epochs")
    read_optimizer(reader, "optim")
    reader.state_if_on("launch.device", "cpu", "use_cpu", "no_cuda")
    if reader.switch("bf16") and reader.switch("fp16"):
        text = f"{reader.tree.file}: bf16 and fp16 are both on, which the Trainer refuses"
        reader.notes.append(Note(text, "turn one of them off"))
    reader.read("launch.backend", "ddp_backend", convert=lambda name: name if name in ("nccl", "gloo") else None)
    if reader.word("eval_strategy", "evaluation_strategy") not in ("", "no", "false") or reader.switch("do_eval"):
        reader.read_table({"train.eval_batch_size": ("per_device_eval_batch_size", eval_batch)})
    for tracker in _TRACKERS:
        if tracker in reader.trial().word("report_to"):
            reader.require(tracker, "report_to")
    for name in CHECKPOINTING:
        reader.state_if_on("train.activation_offload", True, f"{name}_kwargs.offload")


def read_checkpointing(reader: ConfigReader, default: bool | None) -> None:
    """Read activation checkpointing under either name. Every release so far takes the old one."""
    reader.read("train.activation_checkpointing", *CHECKPOINTING, default=default)
    name = CHECKPOINTING[0] if reader.tree.has(CHECKPOINTING[0]) else CHECKPOINTING[1]
    reader.spell_as("train.activation_checkpointing", name, {True: True, False: False})


def read_run(reader: ConfigReader, epochs: str, default_epochs: int = schedule.TRAINER_EPOCHS) -> None:
    """Read how long the run is and what it keeps."""
    reader.read("train.epochs", epochs, default=default_epochs, convert=words.epochs)
    schedule.read_trainer_schedule(reader)
    each_batch = "accelerator_config.gradient_accumulation_kwargs.sync_each_batch"
    reader.state_if_on("train.sync_each_batch", True, each_batch)
    in_section = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}  # one value, as a flag takes it as JSON
    reader.spell_as("train.sync_each_batch", "accelerator_config", {True: in_section})
    is_packed = re.search(r"aqlm|hqq|[23]bit", (reader.value("model.path") or "").lower()) or reader.switch("gptq")
    reader.leave_out(unmodelled.PACKED_BASE, is_packed)
    reader.cannot_change("model.load", "loader.start_method")


def read_optimizer(reader: ConfigReader, name: str) -> None:
    """Read one of transformers' optimizer names."""
    word = reader.word(name)
    _require_matching(reader, name, _OPTIMIZER_PACKAGES)
    if word.startswith(("galore", "apollo")):
        rank = re.search(r"\brank=(\d{1,6})", reader.trial().word("optim_args"))
        inner = "adafactor" if "adafactor" in word else "adamw"
        reader.state("optimizer.name", "adamw_8bit" if "8bit" in word else inner, name)
        use_low_rank(reader, name, int(rank[1]) if rank else GALORE_RANK, "layerwise" in word)
        return
    optimizers.read_optimizer(reader, name, default="adamw")
    if word == "adamw_torch":
        reader.assume("optimizer.impl", "foreach")
    elif not reader.tree.first(name):
        reader.rules.append(_fused_in_new_releases)
    reader.spell_as("optimizer.name", name, _OPTIMIZERS)
    reader.spell(
        "optimizer.impl",
        lambda impl, job: {name: "adamw_torch_fused"} if (impl, job.optimizer.name) == ("fused", "adamw") else None,
    )


def _fused_in_new_releases(job: Job, machine: Machine) -> dict[str, Setting]:
    is_old = satisfies(machine.package_version("transformers"), "<4.55")
    if is_old or not satisfies(machine.torch.version, ">=2.8") or job.optimizer.name != "adamw":
        return {}
    return {"optimizer.impl": Setting("fused", "default", Source("default", "the Trainer's default since torch 2.8"))}


def use_low_rank(reader: ConfigReader, name: str, rank: int, is_layerwise: bool) -> None:
    """Record GaLore or APOLLO, which the key `name` turns on. Neither goes with adapters or with sharding."""
    reader.state("optimizer.low_rank", max(rank, 1), name)
    reader.state("optimizer.impl", "in-backward" if is_layerwise else "loop", name)
    reader.cannot_change("optimizer.name", "optimizer.impl")
    reader.fixed.update(("model.method", "train.strategy", "train.offload"))
    if is_layerwise:
        reader.spell_choices("train.grad_accum", {1: {}})


def _require_matching(reader: ConfigReader, name: str, packages: dict[str, str]) -> None:
    word = reader.trial().word(name)
    for pattern, package in packages.items():
        if re.search(pattern, word):
            reader.require(package, name)


def attention(written: Any) -> str:
    """Return our name for an attention kernel. Flex attention and xformers keep no scores, like SDPA."""
    word = str(written).lower()
    if word == "eager":
        return word
    return "flash" if "flash" in word or re.fullmatch(r"fa\d", word) else "sdpa"


def read_attention(
    reader: ConfigReader, name: str, default: str | None = None, convert: Callable[[Any], str] = attention
) -> None:
    """Read the key that becomes transformers' `attn_implementation`."""
    reader.read("train.attention", name, default=default, convert=convert)
    reader.spell_as("train.attention", name, _ATTENTION)
    _require_matching(reader, name, _ATTENTION_PACKAGES)


def read_liger(reader: ConfigReader, *switches: str) -> None:
    """Read the switches of Liger's kernels. A fix uses the first."""
    reader.state_if_on("train.loss", "fused", *switches)
    reader.require_if_on(dict.fromkeys(switches, "liger_kernel"))
    reader.spell_choices("train.loss", {"fused": {switches[0]: True}})


def read_quantization(reader: ConfigReader, name: str, bits: int) -> None:
    """Record a base model under adapters that is quantized to so many bits, if any."""
    if 0 < bits <= 8:
        reader.state("model.method", "qlora", name)
        reader.state("model.quant_bits", 8 if bits > 4 else 4, name)
        reader.leave_out(unmodelled.PACKED_BASE, bits < 4)


def read_bitsandbytes(reader: ConfigReader) -> None:
    """Read `load_in_4bit` and `load_in_8bit`."""
    if name := reader.first_on("load_in_4bit", "load_in_8bit"):
        read_quantization(reader, name, 4 if name == "load_in_4bit" else 8)


def autocast_changes(reader: ConfigReader, kind: str) -> dict[str, bool]:
    """Return the changes that leave `bf16` or `fp16` on alone, as the Trainer refuses both together."""
    return {kind: True, **reader.turning_off("fp16" if kind == "bf16" else "bf16")}


def _full_shard(job: Job) -> Changes | None:
    return {"fsdp": "full_shard auto_wrap"}


def read_sharding(
    reader: ConfigReader, to_fsdp: Callable[[Job], Changes | None] = _full_shard, is_axolotl: bool = False
) -> bool:
    """Read `deepspeed` and `fsdp`, and say whether FSDP is on. `to_fsdp` gives the changes that turn it on.

    axolotl needs only `fsdp_config` for it, and leaves no choice to accelerate's config.
    """

    def engine(value: str, job: Job) -> Changes | None:
        if job.train.strategy == "fsdp":
            return to_fsdp(job) if job.train.offload == "none" else None
        if job.train.offload == "all" or uses_fsdp:  # the Trainer refuses DeepSpeed beside FSDP
            return None
        return {"deepspeed": deepspeed.new_config(job)}

    options = reader.word("fsdp")
    uses_fsdp = options not in ("", "false") or (is_axolotl and reader.tree.is_section("fsdp_config"))
    reader.spell("train.strategy", engine)
    reader.spell("train.offload", engine)
    before = dict(reader.settings)
    if deepspeed.follow(reader, "deepspeed"):
        _note_disagreements(reader, before)
        if reader.value("train.strategy") == "zero3":  # the model is built already partitioned
            reader.state("model.load", "direct", "deepspeed", "framework")
        return False
    if uses_fsdp:
        _read_fsdp(reader, options)
    elif is_axolotl:
        reader.assume_all(accelerate.UNSHARDED)
    else:
        reader.state_if_on("train.grad_scaler", True, "fp16")
        accelerate.assume_unless_configured(reader, accelerate.UNSHARDED)
    return uses_fsdp


def _note_disagreements(reader: ConfigReader, before: dict[str, Setting]) -> None:
    """The Trainer stops where DeepSpeed's config gives another number than its own arguments."""
    for key in ("train.batch_size", "train.grad_accum"):
        own, theirs = before.get(key), reader.settings.get(key)
        if own and theirs and own.origin == "stated" and own.value != theirs.value:
            text = f"{theirs.source} is {theirs.value}, but {own.source} is {own.value}; the Trainer refuses that"
            reader.notes.append(Note(text, 'write "auto" in DeepSpeed\'s config'))


def _read_fsdp(reader: ConfigReader, options: str) -> None:
    reader.state("train.strategy", "fsdp", "fsdp" if options else "fsdp_config")
    if "offload" in options:
        reader.state("train.offload", "all", "fsdp")
        without = " ".join(word for word in options.split() if word != "offload")
        is_list = isinstance(reader.tree.get("fsdp"), list)
        reader.spell_choices("train.offload", {"none": {"fsdp": without.split() if is_list else without}})
    fsdp.read_section(_fsdp_config(reader), options)
    reader.assume_all({"train.offload": "none", "train.save": "gathered"})


def _fsdp_config(reader: ConfigReader) -> ConfigReader:
    if path := reader.text("fsdp_config"):
        try:
            return reader.on(references.open_tree(path, reader.scope))
        except InputError as error:
            reader.notes.append(Note(f"{reader.source('fsdp_config')}: {error}", "check the path", is_undecided=True))
            reader.doubts.append("fsdp_config")
    return reader.section("fsdp_config")


def _is_sharded(job: Job) -> bool:
    return job.train.strategy != "ddp"


def upcast_when(reader: ConfigReader, adds_copies: Callable[[Job], bool] = _is_sharded) -> None:
    """Give 16-bit weights the fp32 copy that FSDP and DeepSpeed add. Another file or a fix may turn them on."""
    own = reader.settings.get("train.precision")

    def upcast(job: Job, machine: Machine) -> dict[str, Setting]:
        current = job.settings["train.precision"]
        is_upcast = job.model.method == "full" and job.train.autocast and adds_copies(job)
        if not own or current.source != own.source or not is_upcast:
            return {}
        # The type that the weights were loaded in no longer matters, so a doubt about it ends here.
        is_sure = all(map(job.is_certain, ("train.strategy", "train.autocast")))
        origin = "stated" if is_sure and current.origin == "guessed" else current.origin
        return {"train.precision": Setting(current.value.replace("-true", "-mixed"), origin, current.source)}

    reader.rules.append(upcast)
    if spelling := reader.spellings.get("train.precision"):
        reader.spellings["train.precision"] = lambda value, job: (
            None if value.endswith("-true") and adds_copies(job) else spelling(value, job)
        )
