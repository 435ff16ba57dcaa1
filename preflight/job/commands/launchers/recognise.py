"""Which program a command runs, and which of our readers knows it. A reader is imported only when it is needed."""

import os
import re
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from preflight.job.commands.kinds import SHELL_SUFFIXES
from preflight.job.commands.launchers import python
from preflight.job.commands.launchers.builder import LauncherReading, Subcommand
from preflight.job.commands.launchers.prefixes import Command, unwrap
from preflight.job.scope import Scope

MAX_WRAPPER_WORDS = 40
SHELLS = ("bash", "sh", "zsh", "dash", "ksh")

# The first words of a command, and the function that is given the rest.
_LAUNCHERS = {
    "torchrun": "torchrun.read",
    "-m torch.distributed.run": "torchrun.read",
    "-m torch.distributed.launch": "torchrun.read_legacy",
    "accelerate launch": "accelerate.read",
    "accelerate-launch": "accelerate.read",
    "-m accelerate.commands.launch": "accelerate.read",
    "-m accelerate.commands.accelerate_cli launch": "accelerate.read",
    "deepspeed": "deepspeed.read",
    "ds": "deepspeed.read",
    "-m deepspeed.launcher.runner": "deepspeed.read",
    "tune run": "torchtune.read",
    "composer": "others.read",
    "fabric run": "others.read",
    "colossalai run": "others.read",
}
# A framework's command, the subcommands that train, and the function in `frameworks` that is given the Subcommand.
_FRAMEWORKS = {
    "axolotl": ("train", "read_axolotl"),
    "llamafactory-cli": ("train", "read_llamafactory"),
    "lmf": ("train", "read_llamafactory"),
    "-m llamafactory.cli": ("train", "read_llamafactory"),
    "litgpt": ("finetune finetune_lora finetune_full finetune_adapter finetune_adapter_v2 pretrain", "read_plain"),
    "trl": ("sft dpo grpo kto rloo reward distillation", "read_trl"),
    "swift": ("sft pt rlhf", "read_with_variables"),
    "megatron": ("sft pt rlhf", "read_with_variables"),
    "xtuner": ("train", "read_with_variables"),
    "mim": ("train", "read_mim"),
    "-m mim": ("train", "read_mim"),
    **{f"yolo{task}": ("train", "read_plain") for task in ("", " detect", " segment", " classify", " pose", " obb")},
}


class KnownCommand(NamedTuple):
    """A launcher or a framework's command that we have a reader for."""

    reader: str  # `module.function` in this package
    program: str
    subcommand: str
    words: tuple[str, ...]  # after those that name it

    def read(self, scope: Scope) -> LauncherReading:
        """Return what its reader makes of it."""
        module, _, name = self.reader.partition(".")
        function: Callable[..., LauncherReading] = getattr(import_module(f"{__package__}.{module}"), name)
        if self.subcommand:
            return function(Subcommand(self.program, self.subcommand, self.words), scope)
        if module == "others":
            return function(self.program, self.words, scope)
        return function(self.words, scope)


def known_command(words: tuple[str, ...]) -> KnownCommand | None:
    """Return the launcher or framework that these words start with, also as `python /venv/bin/torchrun`."""
    if words and python.is_interpreter(words[0]):
        words = python.without_options(words[1:])
    if not words:
        return None
    words = (os.path.basename(words[0]), *words[1:])
    program = "".join(words[1:2]) if words[0] == "-m" else words[0]
    for length in range(1, min(len(words), 3) + 1):
        start, rest = " ".join(words[:length]), words[length:]
        if start in _LAUNCHERS:
            return KnownCommand(_LAUNCHERS[start], program, "", rest)
        subcommands, function = _FRAMEWORKS.get(start, ("", ""))
        if rest and rest[0] in subcommands.split():
            return KnownCommand(f"frameworks.{function}", program, rest[0], rest[1:])
    return None


def runs_a_shell(command: Command) -> bool:
    """Say whether the command is a shell, a shell script or `sbatch`."""
    return command.name in (*SHELLS, "sbatch") or command.name.endswith(SHELL_SUFFIXES)


def find_program(command: Command, in_script: bool = False) -> Command:
    """Return the command without its prefixes, and without a wrapper that we do not know, if a launch follows that.

    In a script, a wrapper must be a path or a variable: `echo torchrun` and `pip install deepspeed` launch nothing.
    """
    command = unwrap(command)
    words = command.words
    if not words or not _may_be_a_wrapper(command) or (in_script and not re.search(r"[$/]", words[0])):
        return command
    scope = command.scope._replace(python_wrapper=command.name)
    if "$" in command.name and _starts_a_launch(("python", *words[1:])):
        return command._replace(words=("python", *words[1:]), scope=scope)
    for start in range(1, min(len(words), MAX_WRAPPER_WORDS)):
        if _starts_a_launch(words[start:]):
            return command._replace(words=words[start:], scope=scope, wrapper=command.wrapper + words[:start])
    return command


def _may_be_a_wrapper(command: Command) -> bool:
    name = command.name
    if _starts_a_launch(command.words) or python.is_interpreter(name) or name.endswith(".py"):
        return False
    if runs_a_shell(command):  # a script that we cannot find may be an image's entry point
        return name.endswith(SHELL_SUFFIXES) and not command.scope.find(command.words[0])
    return name not in ("preflight", "train-preflight")


def _starts_a_launch(words: tuple[str, ...]) -> bool:
    if known_command(words):
        return len(words) > 1
    program = python.without_options(words[1:]) if python.is_interpreter(words[0]) else ()
    return bool(program) and (program[0] == "-m" or program[0].endswith(".py"))
