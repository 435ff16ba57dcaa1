"""kohya's sd-scripts: flags, or the same keys in a TOML file. The script's name tells the model and the method."""

import os
import re
from dataclasses import replace

from preflight.job.dialects import accelerate, deepspeed, diffusers
from preflight.job.dialects.toolkit import optimizers, references, schedule, unmodelled, words
from preflight.job.dialects.toolkit.reader import ConfigReader, Table
from preflight.records.errors import InputError
from preflight.records.settings import Note, Unmodelled

FLUX_BLOCKS = 57

_KEYS: Table = {
    "train.batch_size": ("train_batch_size", 1),
    "train.grad_accum": ("gradient_accumulation_steps", 1),
    "train.activation_checkpointing": ("gradient_checkpointing", False),
    "train.epochs": ("max_train_epochs", None),
    "train.output_dir": ("output_dir", None),
    "loader.num_workers": ("max_data_loader_n_workers", 8),
    "loader.persistent_workers": ("persistent_data_loader_workers", False),
}
# A single weights file holds the encoders too, or has a name of the user's own; but each script trains one family.
_MODELS = {
    "flux_": "black-forest-labs/FLUX.1-dev",
    "sdxl_": "stabilityai/stable-diffusion-xl-base-1.0",
    "train_(network|db|textual_inversion|control_?net)|fine_tune": "stable-diffusion-v1-5/stable-diffusion-v1-5",
}
_FP8_BASE = Unmodelled("frozen weights in fp8", 0.5, 0.6, ("weights",))


def read(reader: ConfigReader) -> None:
    """Read a script's arguments, and its dataset's config."""
    tree = reader.tree
    flat = {name.rpartition(".")[2]: entry for name, entry in tree.entries.items()}  # it ignores a file's sections
    reader = reader.on(replace(tree, entries=flat))
    script = os.path.basename(tree.call.program)
    reader.read_table(_KEYS)
    if not reader.value("train.epochs"):  # which it puts before the steps
        schedule.read_steps(reader, "max_train_steps")
    words.read_images(reader, "resolution")
    _read_dataset(reader)
    _read_model(reader, script)
    diffusers.read_precision(reader)
    if name := reader.first_on("full_bf16", "full_fp16"):
        reader.state("train.precision", words.pure(name.removeprefix("full_")), name)
    _read_optimizer(reader)
    _read_savings(reader, script)
    if reader.switch("deepspeed"):
        reader.read("train.strategy", "zero_stage", default="zero2", convert=deepspeed.strategy_of)
        deepspeed.read_offload(reader, "offload_optimizer_device", "offload_param_device")
    accelerate.assume_unless_configured(reader, accelerate.UNSHARDED)
    reader.assume("dataset.cache", "none")
    reader.cannot_change("train.loss", "model.load", "model.method", "loader.prefetch_factor")


def _read_dataset(reader: ConfigReader) -> None:
    """A dataset's own batch size and resolution win over `[general]`, and both over the flags."""
    reader.read("dataset.path", "train_data_dir")
    if not (path := reader.text("dataset_config")):
        return
    try:
        dataset = reader.on(references.open_tree(path, reader.scope))
    except InputError as error:
        fix = "check the path, or give the batch with --set train.batch_size=N"
        reader.notes.append(Note(f"{reader.source('dataset_config')}: {error}", fix, is_undecided=True))
        for key in {"train.batch_size", "model.input_shape"} & reader.settings.keys():
            reader.settings[key] = reader.settings[key]._replace(origin="guessed")
        return
    if name := dataset.tree.first("datasets.0.batch_size", "general.batch_size"):
        dataset.read_table({"train.batch_size": (name, None)})
    words.read_images(dataset, "datasets.0.resolution", "general.resolution")
    dataset.read("dataset.path", "datasets.0.subsets.0.image_dir")


def _read_model(reader: ConfigReader, script: str) -> None:
    reader.read("model.path", "pretrained_model_name_or_path")
    is_file = (reader.value("model.path") or ".ckpt").endswith((".safetensors", ".ckpt", ".sft"))
    family = next((model for pattern, model in _MODELS.items() if re.match(pattern, script)), None)
    if is_file and family and not reader.switch("v2") and reader.word("model_type") in ("", "flux"):
        reader.put("model.path", family, reader.scope.source(script).with_remark("the family that it trains"))
    if reader.tree.first("network_module") or "network" in script:
        reader.assume("model.method", "lora", "it trains a network beside the model")
        reader.read_table({"model.lora_rank": ("network_dim", 4)})
        reader.assume("model.lora_targets", ("all-linear",))
    reader.assume("model.method", "full", origin="framework" if family else "default")
    reader.leave_out(unmodelled.SIDE_NETWORK, "control" in script)
    reader.leave_out(unmodelled.PARTLY_FROZEN, "textual_inversion" in script)


def _read_optimizer(reader: ConfigReader) -> None:
    optimizers.read_optimizer(reader, "optimizer_type", default="adamw")
    if not reader.state_if_on("optimizer.name", "adamw_8bit", "use_8bit_adam"):
        reader.state_if_on("optimizer.name", "lion", "use_lion_optimizer")
    reader.spell_as("optimizer.name", "optimizer_type", {"adamw_8bit": "AdamW8bit", "adafactor": "Adafactor"})
    reader.state_if_on("optimizer.impl", "in-backward", "fused_backward_pass", "blockwise_fused_optimizers")
    if not reader.tree.first("optimizer_args"):
        reader.assume("optimizer.impl", "foreach")
    reader.cannot_change("optimizer.impl")


def _read_savings(reader: ConfigReader, script: str) -> None:
    reader.state_if_on("models.vae", "none", "cache_latents", "cache_latents_to_disk")
    cached = ("cache_text_encoder_outputs", "cache_text_encoder_outputs_to_disk")
    if not reader.state_if_on("models.text_encoder", "none", *cached):
        has_adapters = reader.value("model.method") == "lora" and not reader.switch("network_train_unet_only")
        is_trained = has_adapters or reader.switch("train_text_encoder") or script == "train_db.py"
        reader.leave_out(unmodelled.TRAINED_TEXT_ENCODER, is_trained)
    reader.state_if_on("train.activation_offload", True, "cpu_offload_checkpointing")
    reader.state_if_on("train.attention", "sdpa", "sdpa", "xformers", "mem_eff_attn")
    reader.spell_choices("train.attention", {"sdpa": {"sdpa": True}})
    reader.require_if_on({"xformers": "xformers"})
    reader.leave_out(_FP8_BASE, reader.first_on("fp8_base", "fp8_base_unet"))
    if swapped := reader.count("blocks_to_swap"):
        # FLUX's double blocks are the larger, and are swapped first. Other models have fewer blocks.
        kept = max(1 - swapped / FLUX_BLOCKS, 0.0)
        what = f"{swapped} blocks that wait in host RAM"
        reader.unmodelled.append(Unmodelled(what, kept**2, min(kept + 0.1, 1.0), ("weights",)))
