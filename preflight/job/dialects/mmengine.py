"""The configs of OpenMMLab's runner, and of XTuner on top of it."""

import re

from preflight.job.dialects import deepspeed, guessing
from preflight.job.dialects.toolkit import optimizers, schedule, unmodelled, words
from preflight.job.dialects.toolkit.reader import ConfigReader, Table

_KEYS: Table = {
    "train.batch_size": ("train_dataloader.batch_size", 1),
    "train.grad_accum": ("optim_wrapper.accumulative_counts", 1),
    "train.eval_batch_size": ("val_dataloader.batch_size", None),
    "train.epochs": ("train_cfg.max_epochs", None),
    "train.output_dir": ("work_dir", None),
    "loader.num_workers": ("train_dataloader.num_workers", 0),
    "loader.pin_memory": ("train_dataloader.pin_memory", False),
    "loader.persistent_workers": ("train_dataloader.persistent_workers", False),
    "loader.prefetch_factor": ("train_dataloader.prefetch_factor", 2),
}
_SIZES = {"t": "tiny", "s": "small", "b": "base", "l": "large", "h": "huge"}
_NAMES = {  # a backbone's class, and how the tables name it
    "visiontransformer": "vit_{arch}_patch{patch_size}_224",
    "swintransformer": "swin_{arch}_patch4_window7_224",
    "resnet": "resnet{depth}",
    "resnetv1c": "resnet{depth}",
    "resnetv1d": "resnet{depth}",
    "resnext": "resnext{depth}_{groups}x{width_per_group}d",
    "mobilenetv2": "mobilenet_v2",
    "mobilenetv3": "mobilenet_v3_{arch}",
    "densenet": "densenet{arch}",
}


def read(reader: ConfigReader) -> None:
    """Read a config with its bases."""
    reader.read_table(_KEYS)
    schedule.read_steps(reader, "train_cfg.max_iters")
    reader.read("dataset.path", "train_dataloader.dataset.data_root")
    reader.read("loader.start_method", "env_cfg.mp_cfg.mp_start_method")
    optimizers.read_optimizer(reader, "optim_wrapper.optimizer.type")
    reader.read("optimizer.momentum", "optim_wrapper.optimizer.momentum")
    reader.state_if_on("optimizer.impl", "fused", "optim_wrapper.optimizer.fused")
    _read_precision(reader)
    if reader.tree.has("model.backbone"):
        _read_backbone(reader)
    hooks = [name for name in reader.tree.names() if re.fullmatch(r"custom_hooks\.\d+\.type", name)]
    if ema := next((name for name in hooks if "ema" in reader.trial().word(name)), None):
        reader.state("train.ema", True, ema)
    if not reader.tree.has("strategy", "model_wrapper_cfg", "deepspeed"):
        reader.assume_all({"train.strategy": "ddp", "train.offload": "none"})
    deepspeed.follow_flag(reader)
    guessing.guess(reader)
    reader.assume("dataset.cache", "none")


def _read_precision(reader: ConfigReader) -> None:
    wrapper = "optim_wrapper.type"
    name = wrapper if reader.word(wrapper).startswith("amp") else reader.first_on("amp")
    if name:
        kind = "bf16" if "bfloat16" in reader.word("optim_wrapper.dtype") else "fp16"
        reader.state("train.precision", words.mixed(kind), name)
    reader.assume("train.precision", "fp32")
    choices = {
        words.mixed(kind): {wrapper: "AmpOptimWrapper", "optim_wrapper.dtype": words.DTYPES[kind]}
        for kind in ("bf16", "fp16")
    }
    reader.spell_choices("train.precision", choices)


def _read_backbone(reader: ConfigReader) -> None:
    """A classifier is little more than its backbone. A detector or a segmenter is much more."""
    backbone = reader.section("model.backbone").trial()
    kind, arch = words.bare(backbone.text("type")), backbone.word("arch").removeprefix("deit-")
    fields = {name: backbone.count(name) for name in ("depth", "patch_size", "groups", "width_per_group")}
    pattern = _NAMES.get(kind, kind + ("{depth}" if fields["depth"] else "_{arch}"))
    name = backbone.text("model_name") or pattern.format(arch=_SIZES.get(arch, arch), **fields).rstrip("_")
    is_classifier = reader.word("model.type") == "imageclassifier"
    if words.known_model(name):
        reader.state("model.path", name, "model.backbone.type")
        reader.leave_out(unmodelled.AROUND_BACKBONE, not is_classifier)
        reader.leave_out(unmodelled.PARTLY_FROZEN, backbone.count("frozen_stages"))
    reader.read("train.activation_checkpointing", "model.backbone.with_cp", default=False)
    if kind.startswith(("res", "swin", "convnext")):  # not every backbone takes the argument
        reader.spell_as("train.activation_checkpointing", "model.backbone.with_cp")
    steps = r"train_dataloader\.dataset\..*pipeline\.\d+\.(scale|crop_size|size)"
    if sizes := [name for name in reader.tree.names() if re.fullmatch(steps, name)]:
        words.read_images(reader.quietly(), sizes[-1], origin="stated" if is_classifier else "guessed")
    reader.assume("model.method", "full")
    reader.cannot_change("model.method", "train.loss")
