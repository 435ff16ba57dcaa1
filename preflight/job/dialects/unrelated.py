"""Telling that a file is no training config."""

import re
from collections.abc import Callable

from preflight.job.dialects.toolkit.tree import Tree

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
    """Return what a file is, if it is a well-known kind that trains nothing."""
    return next((kind for kind, matches in _OTHER_FILES.items() if matches(tree)), None)


def speaks_of_training(tree: Tree) -> bool:
    """Say whether any key has to do with training."""
    return any(re.search(_TRAINING_WORDS, name) for name in tree.entries)
