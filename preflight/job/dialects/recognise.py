"""Telling whose config a file or a command holds, from the program that takes it or from its keys."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from preflight.job.dialects.toolkit.tree import Tree


class Dialect(NamedTuple):
    """One framework's way to write a job."""

    name: str
    module: str  # in this package; it has `read(reader)`
    matches: Callable[[Tree], bool]
    framework: str = ""  # the value of `train.framework`
    programs: str = ""  # a pattern for the commands and modules that take it, whatever the keys are
    command_syntax: str = ""  # how a command that holds the whole config gives a key; empty if none can
    file_wins: bool = False  # over the command


def _is_torchtune(tree: Tree) -> bool:
    return tree.has("model._component_", "policy_model._component_", "checkpointer._component_")


def _is_accelerate(tree: Tree) -> bool:
    return tree.has("distributed_type", "compute_environment") and not _has_key(tree, "batch_size")


def _is_axolotl(tree: Tree) -> bool:
    """alpaca-lora's many copies have `base_model` and `micro_batch_size` too."""
    its_keys = sum(map(tree.has, ("micro_batch_size", "datasets", "pretraining_dataset", "adapter", "sample_packing")))
    lists_datasets = isinstance(tree.get("datasets"), list) and not tree.has("batch_size")
    return tree.has("base_model") and (tree.has("sequence_len") or its_keys > 1 or lists_datasets)


def _is_litgpt(tree: Tree) -> bool:
    names_model = tree.has("checkpoint_dir", "model_name", "model_config")
    return names_model and tree.has("train.micro_batch_size") and tree.has("train.global_batch_size", "out_dir")


def _is_latent_diffusion(tree: Tree) -> bool:
    """Many borrow `target` and `params` for the model, and train it in a way of their own."""
    is_only_model = all(name.startswith("model.") for name in tree.entries)
    return tree.has("model.target") and (tree.has("data.target", "data.params", "lightning") or is_only_model)


def _is_llamafactory(tree: Tree) -> bool:
    has_its_keys = tree.has("finetuning_type", "infer_backend") or sum(map(tree.has, _LLAMAFACTORY_KEYS)) > 1
    return tree.has("model_name_or_path") and has_its_keys


def _is_llamafactory_v1(tree: Tree) -> bool:
    return tree.has("model") and tree.has("dist_config", "kernel_config", "model_class", "peft_config.export_dir")


def _is_trainer(tree: Tree) -> bool:
    has_its_keys = tree.has("num_train_epochs", "use_peft", "lr_scheduler_type", "save_strategy", "dataset_name")
    has_other_batch = any(re.search(r"(?<!eval_)batch_size$", name) for name in tree.entries)
    if tree.has("per_device_train_batch_size") or tree.call.trainer.startswith(("transformers.", "trl.")):
        return True
    return tree.has("model_name_or_path") and (has_its_keys or imports(tree, "trl")) and not has_other_batch


def imports(tree: Tree, package: str) -> bool:
    """Say whether the script that takes the config imports a package."""
    return tree.call.script is not None and package in tree.call.script.imports


def _may_be_swift(tree: Tree) -> bool:
    """Its keys are too plain to tell, where a script of the user's own takes them."""
    is_for_swift = not tree.call.program or imports(tree, "swift")
    return is_for_swift and isinstance(tree.get("model"), str) and tree.has("dataset") and not tree.has("batch_size")


def _is_swift(tree: Tree) -> bool:
    return _may_be_swift(tree) and tree.has("tuner_type", "train_type", "rlhf_type", "split_dataset_ratio")


def _is_megatron_swift(tree: Tree) -> bool:
    return _may_be_swift(tree) and tree.has("tensor_model_parallel_size", "recompute_granularity")


def _is_megatron(tree: Tree) -> bool:
    has_its_keys = tree.has("tensor_model_parallel_size", "use_mcore_models") or (
        tree.has("num_attention_heads") and tree.has("micro_batch_size")
    )
    return (
        has_its_keys
        and tree.has("seq_length", "encoder_seq_length")
        and not tree.has("batch_size", "zero_optimization")
    )


def _is_nanotron(tree: Tree) -> bool:
    return tree.has("tokens.micro_batch_size") and tree.has("parallelism")


def _is_verl(tree: Tree) -> bool:
    return tree.has("actor_rollout_ref", "model.partial_pretrain")


def _is_openrlhf(tree: Tree) -> bool:
    return (tree.has("micro_train_batch_size") and tree.has("pretrain")) or tree.has("ds.zero_stage")


def _is_kohya(tree: Tree) -> bool:
    """Its TOML files put the keys into sections of any name."""
    its_keys = ("network_module", "save_model_as", "dataset_config", "max_data_loader_n_workers", "optimizer_type")
    return _has_key(tree, "pretrained_model_name_or_path") and any(_has_key(tree, name) for name in its_keys)


def _is_diffusers(tree: Tree) -> bool:
    has_its_keys = tree.has("resolution", "instance_prompt", "instance_data_dir", "max_train_steps", "train_batch_size")
    return tree.has("pretrained_model_name_or_path") and has_its_keys and not tree.has("batch_size")


def _is_mmengine(tree: Tree) -> bool:
    return tree.has("train_dataloader") and tree.has("optim_wrapper", "train_cfg", "default_hooks")


def _is_torchtitan(tree: Tree) -> bool:
    return tree.has("model.flavor") and tree.has("job", "training")


def _is_nvdiffrecmc(tree: Tree) -> bool:
    return tree.has("ref_mesh") and tree.has("train_res", "texture_res", "batch", "iter")


def _is_deepspeed(tree: Tree) -> bool:
    has_its_keys = tree.has(
        "steps_per_print", "wall_clock_breakdown", "fp16.enabled", "bf16.enabled", "optimizer.params"
    )
    return tree.has("zero_optimization", "train_micro_batch_size_per_gpu") or (
        tree.has("train_batch_size") and has_its_keys
    )


def is_hydra(tree: Tree) -> bool:
    """Say whether the file is part of a Hydra tree."""
    return isinstance(tree.get("defaults"), list) or tree.is_section("hydra") or _has_key(tree, "_target_")


def is_lightning_cli(tree: Tree) -> bool:
    """Say whether LightningCLI reads the file."""
    return tree.has("seed_everything", "model.class_path", "data.class_path")


def is_lightning_trainer(section: Tree) -> bool:
    """Say whether a section holds a name that is Lightning's alone, as many have a `trainer` of their own."""
    target = section.get("_target_")
    if isinstance(target, str):
        return target.endswith(".Trainer") and ("lightning" in target or target.startswith("pl."))
    return section.has(*_LIGHTNING_KEYS.split()) or (section.has("devices") and section.has("accelerator", "strategy"))


def _is_lightning(tree: Tree) -> bool:
    if tree.has("_target_"):  # a file of Hydra's `trainer` group, alone
        return is_lightning_trainer(tree)
    if tree.call.trainer.startswith("lightning.") and not tree.has("lightning"):
        return True
    if not tree.is_file:
        return tree.has("trainer.devices", "trainer.precision") or is_lightning_trainer(tree.section("trainer"))
    return (is_lightning_cli(tree) and tree.has("trainer", "data")) or is_lightning_trainer(tree.section("trainer"))


def _is_ultralytics(tree: Tree) -> bool:
    is_named = re.search(r"yolo|rtdetr", str(tree.get("model")).lower())
    has_its_keys = (tree.has("imgsz") and tree.has("task", "mode", "data", "lr0")) or (is_named and tree.has("data"))
    return (
        bool(has_its_keys) and not tree.has("batch_size") and not any(map(tree.is_section, ("data", "model", "train")))
    )


def _has_key(tree: Tree, last: str) -> bool:
    return any(name.rpartition(".")[2] == last for name in tree.entries)


_LLAMAFACTORY_KEYS = ("stage", "template", "cutoff_len", "export_dir")
_LIGHTNING_KEYS = (
    "accumulate_grad_batches check_val_every_n_epoch num_sanity_val_steps limit_train_batches limit_val_batches "
    "val_check_interval gradient_clip_val default_root_dir fast_dev_run enable_checkpointing"
)

OWN = Dialect("your own format", "own", lambda tree: True)
DIALECTS = (  # the first that matches reads the file
    Dialect("torchtune", "torchtune", _is_torchtune, "torchtune"),
    Dialect("accelerate", "accelerate", _is_accelerate),
    Dialect("axolotl", "axolotl", _is_axolotl, "axolotl"),
    Dialect("verl", "verl", _is_verl, "verl", r"verl\.trainer\.(main_ppo|\w*sft_trainer\w*)", "hydra"),
    Dialect("LLaMA-Factory", "llamafactory", _is_llamafactory, "llamafactory", command_syntax="flag"),
    Dialect("LLaMA-Factory v1", "llamafactory_v1", _is_llamafactory_v1, "llamafactory"),
    Dialect("Megatron-SWIFT", "megatron_swift", _is_megatron_swift, "megatron", r"megatron|swift\.cli\._meg.*", "flag"),
    Dialect("ms-swift", "swift", _is_swift, "swift", r"swift|swift\.cli\.(sft|pt|rlhf)", "flag"),
    Dialect("OpenRLHF", "openrlhf", _is_openrlhf, "openrlhf", r"openrlhf\.cli\.train_\w+", "switch"),
    Dialect("TrainingArguments", "trl", _is_trainer, "transformers", r"trl|trl\.scripts\.\w+", "flag"),
    Dialect("Megatron", "megatron", _is_megatron, "megatron", command_syntax="switch"),
    Dialect("nanotron", "nanotron", _is_nanotron, "nanotron"),
    Dialect("kohya", "kohya", _is_kohya, "kohya", command_syntax="switch"),
    Dialect("diffusers", "diffusers", _is_diffusers, "diffusers", command_syntax="switch"),
    Dialect("DeepSpeed", "deepspeed", _is_deepspeed),
    Dialect("litgpt", "litgpt", _is_litgpt, "litgpt", "litgpt", "flag"),
    Dialect("torchtitan", "torchtitan", _is_torchtitan, "torchtitan"),
    Dialect("mmengine", "mmengine", _is_mmengine, "mmengine"),
    Dialect("latent-diffusion", "ldm", _is_latent_diffusion, "lightning"),
    Dialect("Lightning", "lightning", _is_lightning, "lightning", command_syntax="flag"),
    Dialect("Ultralytics", "ultralytics", _is_ultralytics, "ultralytics", "yolo", "word"),
    Dialect("nvdiffrecmc", "nvdiffrecmc", _is_nvdiffrecmc, file_wins=True),
)


def dialect_of(tree: Tree) -> Dialect:
    """Return the dialect of the program, or else the first whose keys the tree has."""
    program = os.path.basename(tree.call.program)
    for dialect in DIALECTS:
        if dialect.programs and re.fullmatch(dialect.programs, program):
            return dialect
    is_file = tree.is_file
    return next((one for one in DIALECTS if (is_file or one.command_syntax) and one.matches(tree)), OWN)
