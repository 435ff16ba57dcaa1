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


OWN = Dialect("your own format", "own", lambda tree: True)
DIALECTS: tuple[Dialect, ...] = ()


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
