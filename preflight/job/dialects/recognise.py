"""Telling from its keys whose config a file is, or that it is none."""

import re
from collections.abc import Callable
from typing import NamedTuple

from preflight.job.dialects.toolkit.tree import Tree


class Dialect(NamedTuple):
    name: str
    module: str  # in this package; it has `read(draft)`
    matches: Callable[[Tree], bool]
    command_syntax: str = "flag"  # how its command overrides a key: flag (`--key value`) or word (`key=value`)
    takes_flags: bool = False  # a command can hold the whole config
    file_wins: bool = False  # over the command


def _is_torchtune(tree: Tree) -> bool:
    return tree.has("model._component_", "policy_model._component_", "checkpointer._component_")


def _is_accelerate(tree: Tree) -> bool:
    return tree.has("distributed_type", "compute_environment") and not has_key(tree, "batch_size")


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
    return tree.has("per_device_train_batch_size") or (
        tree.has("model_name_or_path") and has_its_keys and not has_other_batch
    )


def _is_deepspeed(tree: Tree) -> bool:
    has_its_keys = tree.has(
        "steps_per_print", "wall_clock_breakdown", "fp16.enabled", "bf16.enabled", "optimizer.params"
    )
    return tree.has("zero_optimization", "train_micro_batch_size_per_gpu") or (
        tree.has("train_batch_size") and has_its_keys
    )


def _is_hydra(tree: Tree) -> bool:
    return isinstance(tree.get("defaults"), list) or tree.is_section("hydra") or has_key(tree, "_target_")


def is_lightning_cli(tree: Tree) -> bool:
    return tree.has("seed_everything", "model.class_path", "data.class_path")


def is_lightning_trainer(section: Tree) -> bool:
    """Many have a `trainer` of their own, so it takes a name that is Lightning's alone."""
    target = section.get("_target_")
    if isinstance(target, str):
        return target.endswith(".Trainer") and ("lightning" in target or target.startswith("pl."))
    return section.has(*_LIGHTNING_KEYS.split()) or (section.has("devices") and section.has("accelerator", "strategy"))


def _is_lightning(tree: Tree) -> bool:
    if tree.syntax == "flag":
        return tree.has("trainer.devices", "trainer.precision") or is_lightning_trainer(tree.section("trainer"))
    return (is_lightning_cli(tree) and tree.has("trainer", "data")) or is_lightning_trainer(tree.section("trainer"))


def _is_ultralytics(tree: Tree) -> bool:
    is_named = re.search(r"yolo|rtdetr", str(tree.get("model")).lower())
    has_its_keys = (tree.has("imgsz") and tree.has("task", "mode", "data", "lr0")) or (is_named and tree.has("data"))
    return (
        bool(has_its_keys) and not tree.has("batch_size") and not any(map(tree.is_section, ("data", "model", "train")))
    )


def has_key(tree: Tree, last: str) -> bool:
    return any(name.rpartition(".")[2] == last for name in tree.entries)


_LLAMAFACTORY_KEYS = ("stage", "template", "cutoff_len", "export_dir")
_LIGHTNING_KEYS = (
    "accumulate_grad_batches check_val_every_n_epoch num_sanity_val_steps limit_train_batches limit_val_batches "
    "val_check_interval gradient_clip_val default_root_dir fast_dev_run enable_checkpointing"
)

OWN = Dialect("your own format", "own", lambda tree: True)
DIALECTS = (  # the first that matches reads the file
    Dialect("torchtune", "torchtune", _is_torchtune, "word"),
    Dialect("accelerate", "accelerate", _is_accelerate),
    Dialect("axolotl", "axolotl", _is_axolotl),
    Dialect("Hydra", "hydra", _is_hydra, "word"),
    Dialect("LLaMA-Factory", "llamafactory", _is_llamafactory, "word", takes_flags=True),
    Dialect("LLaMA-Factory v1", "llamafactory_v1", _is_llamafactory_v1, "word"),
    Dialect("TrainingArguments", "trl", _is_trainer, takes_flags=True),
    Dialect("DeepSpeed", "deepspeed", _is_deepspeed),
    Dialect("litgpt", "litgpt", _is_litgpt, takes_flags=True),
    Dialect("torchtitan", "torchtitan", lambda tree: tree.has("model.flavor") and tree.has("job", "training")),
    Dialect("latent-diffusion", "ldm", _is_latent_diffusion, "word"),
    Dialect("Lightning", "lightning", _is_lightning, takes_flags=True),
    Dialect("Ultralytics", "ultralytics", _is_ultralytics, "word", takes_flags=True),
    Dialect(
        "nvdiffrecmc",
        "nvdiffrecmc",
        lambda tree: tree.has("ref_mesh") and tree.has("train_res", "texture_res", "batch", "iter"),
        file_wins=True,
    ),
)


def dialect_of(tree: Tree, among: tuple[Dialect, ...] = DIALECTS) -> Dialect:
    return next((dialect for dialect in among if dialect.matches(tree)), OWN)


_MACHINE_KEYS = ("memory.total", "memory.limit", "shm.size", "driver.version", "torch.archs", "taken_at", "wsl.config")
_OTHER_FILES: dict[str, Callable[[Tree], bool]] = {
    "a CI workflow": lambda tree: tree.is_section("jobs") and tree.has("on", "true", "workflows"),
    "a package.json": lambda tree: tree.has("name") and tree.has("dependencies", "devdependencies", "scripts.test"),
    "a pyproject.toml": lambda tree: tree.has("build_system", "project.dependencies", "tool.poetry", "tool.ruff"),
    "a model's config.json; name its folder with --set model.path=FOLDER": lambda tree: (
        (
            tree.has("transformers_version", "_diffusers_version")
            or (tree.has("architectures") and tree.has("model_type"))
        )
        and not tree.has("batch_size", "per_device_train_batch_size", "learning_rate")
    ),
    "a machine file; pass it with --machine": lambda tree: tree.has(*_MACHINE_KEYS) and not tree.has("model", "train"),
    "a report of preflight's": lambda tree: tree.has("schema") and tree.has("checks"),
    "a Kubernetes object that runs no job": lambda tree: tree.has("apiversion") and tree.has("kind"),
    "a YOLO dataset; name it under `data:` in the training config": lambda tree: (
        tree.has("train") and tree.has("val") and tree.has("names", "nc") and not tree.is_section("train")
    ),
    "a notebook": lambda tree: tree.has("nbformat"),
}
_TRAINING_WORDS = (
    r"(^|[._])(lr|learning_?rate|epochs?|batch_?size|optim|optimizer|weight_decay|warmup|loss|criterion|dropout|"
    r"datasets?|dataloader|trainer|train|training|pretrained|backbone|num_workers|max_(steps|iters?)|"
    r"data_(dir|path|root)|checkpoint|ckpt|lora|amp|bf16|fp16)($|[._])|^model($|[._])"
)


def what_else(tree: Tree) -> str | None:
    """What a file is, if it is a well-known kind that trains nothing."""
    return next((kind for kind, matches in _OTHER_FILES.items() if matches(tree)), None)


def speaks_of_training(tree: Tree) -> bool:
    return any(re.search(_TRAINING_WORDS, name) for name in tree.entries)
