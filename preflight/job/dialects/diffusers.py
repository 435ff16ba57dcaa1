"""The flags of diffusers' example scripts, which their many copies keep. The script's name tells what is trained."""

import os
import re

from preflight.job.dialects import accelerate, guessing
from preflight.job.dialects.toolkit import optimizers, schedule, unmodelled, words
from preflight.job.dialects.toolkit.reader import ConfigReader, Table
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.settings import Setting, Unmodelled
from preflight.records.source import Source

_KEYS: Table = {
    "model.path": ("pretrained_model_name_or_path", None),
    "train.batch_size": ("train_batch_size", None),  # 4 or 16, by the script
    "train.grad_accum": ("gradient_accumulation_steps", 1),
    "train.activation_checkpointing": ("gradient_checkpointing", False),
    "train.epochs": ("num_train_epochs", None),
    "train.output_dir": ("output_dir", None),
    "train.keep_checkpoints": ("checkpoints_total_limit", None),
    "loader.num_workers": ("dataloader_num_workers", 0),
}
_ATTENTION_LAYERS = ("to_q", "to_k", "to_v", "to_out.0")
_EXAMPLES = "train_(text_to_image|dreambooth|instruct_pix2pix|controlnet|t2i_adapter|lcm_)|textual_inversion"
_WHOLE_DENOISER = r"train_(text_to_image|dreambooth|instruct_pix2pix)(_(sdxl|sd3|flux))?\.py"
_FREES_TEXT_ENCODERS = r"dreambooth_(lora_)?(flux|sd3|qwen|hidream|sana|lumina)"
_BY_SCRIPT = {
    "controlnet|t2i_adapter|ip_adapter": unmodelled.SIDE_NETWORK,
    "textual_inversion|custom_diffusion": unmodelled.PARTLY_FROZEN,
    "distill": Unmodelled("the frozen teacher and target networks", 1.0, 2.0),
}
_CLASS_IMAGES = Unmodelled("prior preservation, which adds a class image to each sample", 2.0, 2.0, ("activations",))


def read(reader: ConfigReader) -> None:
    """Read a script's flags. Their defaults differ between scripts, so few are assumed."""
    script = os.path.basename(reader.tree.call.program)
    reader.read_table(_KEYS)
    schedule.read_steps(reader, "max_train_steps", "checkpointing_steps")
    words.read_images(reader, "resolution")
    _read_method(reader, script)
    read_precision(reader)
    optimizers.read_optimizer(reader, "optimizer", default="adamw")
    if reader.value("optimizer.name") == "adamw" and reader.word("optimizer") in ("", "adamw"):
        reader.state_if_on("optimizer.name", "adamw_8bit", "use_8bit_adam")
    reader.spell_choices("optimizer.name", {"adamw_8bit": {"use_8bit_adam": True}})
    if not reader.switch("offload_ema"):
        reader.state_if_on("train.ema", True, "use_ema")
    _read_encoders(reader, script)
    reader.leave_out(_CLASS_IMAGES, reader.switch("with_prior_preservation"))
    reader.leave_out(unmodelled.FP8, reader.switch("do_fp8_training"))
    reader.require_if_on({"enable_xformers_memory_efficient_attention": "xformers"})
    if re.match(_EXAMPLES, script):
        guessing.guess(reader, ("dataset.path",))
    else:  # a copy with a new name may have changed anything
        reader.doubts.append(script)
        guessing.guess(reader)
    reader.assume_all({"train.attention": "sdpa", "dataset.cache": "none", "optimizer.impl": "foreach"})
    accelerate.assume_unless_configured(reader, accelerate.UNSHARDED)
    reader.cannot_change("train.attention", "train.loss", "optimizer.impl", "model.load", "loader.prefetch_factor")


def _read_method(reader: ConfigReader, script: str) -> None:
    if "lora" in script or reader.tree.has("rank", "lora_rank", "lora_layers"):
        reader.assume("model.method", "lora", f"{script} trains adapters")
        reader.read_table({"model.lora_rank": ("rank lora_rank", 4), "model.lora_targets": ("lora_layers", None)})
        reader.assume("model.lora_targets", _ATTENTION_LAYERS)
        if reader.tree.first("bnb_quantization_config_path"):
            reader.state("model.method", "qlora", "bnb_quantization_config_path")
    reader.assume("model.method", "full", origin="framework" if re.fullmatch(_WHOLE_DENOISER, script) else "default")
    reader.cannot_change("model.method")  # that takes another script
    for pattern, part in _BY_SCRIPT.items():
        reader.leave_out(part, re.search(pattern, script))


def _read_encoders(reader: ConfigReader, script: str) -> None:
    reader.state_if_on("models.vae", "none", "cache_latents")
    reader.state_if_on("models.text_encoder", "none", "pre_compute_text_embeddings")
    reader.state_if_on("models.offload", True, "offload")
    if reader.switch("train_text_encoder"):
        reader.unmodelled.append(unmodelled.TRAINED_TEXT_ENCODER)
    elif script == "train_text_to_image_sdxl.py":
        reader.assume("models.vae", "none", "the script encodes all images first")
        reader.assume("models.text_encoder", "none", "the script encodes all prompts first")
    elif re.search(_FREES_TEXT_ENCODERS, script) and not reader.tree.has("caption_column"):
        reader.assume("models.text_encoder", "none", "the script encodes its one prompt first")


def read_precision(reader: ConfigReader) -> None:
    """Read `mixed_precision`. What is frozen is cast to that type, and what is trained stays in fp32."""
    choices = {"no": "fp32", "false": "fp32", "fp16": "fp16-mixed", "bf16": "bf16-mixed"}
    reader.read_choice("train.precision", "mixed_precision", choices)
    accelerate.assume_unless_configured(reader, {"train.precision": "fp32"})
    if reader.value("model.method") == "lora":
        reader.rules.append(_cast_frozen_weights)


def _cast_frozen_weights(job: Job, machine: Machine) -> dict[str, Setting]:
    """Where accelerate's own option turns autocast on, the precision is not settled yet, but fp16 has its scaler."""
    if not job.train.autocast:
        return {}
    is_fp16 = job.train.precision == "fp16-mixed" or job.train.grad_scaler
    source = Source("default", "follows the precision")
    return {"model.dtype": Setting("float16" if is_fp16 else "bfloat16", "framework", source)}
