"""Launch commands, read and never run. Each launcher has a module with a function `read(words, scope)`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

from preflight.job.commands.kinds import SHELL_SUFFIXES
from preflight.job.commands.launchers import python
from preflight.job.commands.launchers.builder import Launch
from preflight.job.commands.launchers.prefixes import Command, unwrap
from preflight.job.merge import merge
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.source import Source
from preflight.records.spec import JobSpec, Note

_LAUNCHERS: dict[tuple[str, ...], str] = {  # the first words of a command, and the function that reads the rest
    ("torchrun",): "torchrun.read",
    ("-m", "torch.distributed.run"): "torchrun.read",
    ("-m", "torch.distributed.launch"): "torchrun.read_legacy",
    ("accelerate", "launch"): "accelerate.read",
    ("accelerate-launch",): "accelerate.read",
    ("-m", "accelerate.commands.launch"): "accelerate.read",
    ("-m", "accelerate.commands.accelerate_cli", "launch"): "accelerate.read",
    ("deepspeed",): "deepspeed.read",
    ("ds",): "deepspeed.read",
    ("-m", "deepspeed.launcher.runner"): "deepspeed.read",
    ("tune", "run"): "torchtune.read",
    ("axolotl", "train"): "axolotl.read",
    ("llamafactory-cli", "train"): "llamafactory.read",
    ("lmf", "train"): "llamafactory.read",
    ("-m", "llamafactory.cli", "train"): "llamafactory.read",
    ("litgpt", "finetune"): "litgpt.read_lora",
    ("litgpt", "finetune_lora"): "litgpt.read_lora",
    ("litgpt", "finetune_full"): "litgpt.read_full",
    ("litgpt", "pretrain"): "litgpt.read_full",
    ("yolo", "train"): "ultralytics.read",
    **{("yolo", task, "train"): "ultralytics.read" for task in ("detect", "segment", "classify", "pose", "obb")},
}
MAX_WRAPPER_WORDS = 40
SHELLS = ("bash", "sh", "zsh", "dash", "ksh")


class RankCommand(NamedTuple):
    """What one rank of a launch command runs."""

    python: str | None  # the interpreter, where the command names one
    variables: Mapping[str, str]  # set by prefixes and by the launcher's options
    argv: tuple[str, ...]  # for Python: the script, or `-m` and a module, then their arguments
    local_rank_flag: str | None  # the launcher puts `FLAG=N` before the script's own arguments
    wrapper: tuple[str, ...] = ()  # `uv run`, `apptainer exec --nv image.sif`: the words to put before `python`


def split_command(command: Sequence[str]) -> RankCommand:
    """Raises InputError where a rank is not a Python program that we can name."""
    inner = find_program(Command(tuple(command), Scope.of_this_host()))
    launch = None if runs_a_shell(inner) else _launch(inner)
    if not launch or not launch.uses_python or not launch.program or inner.request.scheduler == "docker":
        raise InputError("the launch command names no Python script; give the line that starts it: torchrun train.py")
    variables = {**inner.scope.exported, **(launch.spec.value("launch.env") or {})}
    interpreter = inner.words[0] if python.is_interpreter(inner.name) else None
    return RankCommand(interpreter, variables, launch.program, launch.local_rank_flag, inner.wrapper)


def find_program(command: Command, in_script: bool = False) -> Command:
    """Without its prefixes, and without a wrapper that we do not know, if a launch follows that.

    In a script, a wrapper must be a path or a variable: `echo torchrun` and `pip install deepspeed` launch nothing.
    """
    command = unwrap(command)
    words = command.words
    if not words or _starts_a_launch(words) or python.is_interpreter(command.name) or command.name.endswith(".py"):
        return command
    if runs_a_shell(command) and (not command.name.endswith(SHELL_SUFFIXES) or command.scope.find(words[0])):
        return command
    if command.name in ("preflight", "train-preflight") or (in_script and not re.search(r"[$/]", words[0])):
        return command
    scope = command.scope._replace(python_wrapper=command.name)
    if "$" in command.name and _starts_a_launch(("python", *words[1:])):
        return command._replace(words=("python", *words[1:]), scope=scope)
    start = next((at for at in range(1, min(len(words), MAX_WRAPPER_WORDS)) if _starts_a_launch(words[at:])), 0)
    return (
        command._replace(words=words[start:], scope=scope, wrapper=command.wrapper + words[:start])
        if start
        else command
    )


def _starts_a_launch(words: tuple[str, ...]) -> bool:
    if launcher_of(words):
        return len(words) > 1
    program = python.without_options(words[1:]) if python.is_interpreter(words[0]) else ()
    return bool(program) and (program[0] == "-m" or program[0].endswith(".py"))


def read_launch(command: Command) -> JobSpec:
    """Return the job of a command that is no shell, and whose prefixes are gone."""
    from preflight.job.commands.launchers.arguments import read_program
    from preflight.job.commands.launchers.surroundings import read_surroundings

    launch = _launch(command)
    program = read_program(launch, command.scope)
    label = JobSpec(sources=(Source("command", command.scope.file or _label(command, launch)),))
    surroundings = read_surroundings(command, python.is_interpreter(command.name) or bool(launcher_of(command.words)))
    return _with_whole_node(merge(label, surroundings, program, _with_tasks(launch.spec, command)))


def _with_whole_node(spec: JobSpec) -> JobSpec:
    """Under `--exclusive`, more ranks than the GPUs that were asked for are no mistake."""
    gpus, ranks = spec.settings.get("resources.gpus"), spec.value("launch.nproc")
    if not gpus or gpus.origin != "guessed" or not isinstance(ranks, int) or ranks <= gpus.value:
        return spec
    return replace(spec, settings={key: one for key, one in spec.settings.items() if one is not gpus})


def _label(command: Command, launch: Launch) -> str:
    """`torchrun train.py`"""
    launcher = launch.spec.value("launch.launcher")
    program = [word for word in launch.program[:2] if word != "-m"][:1] if launch.uses_python else []
    names = [
        command.name if launcher in (None, "none") else launcher,
        *(one for one in program if one in command.words),
    ]
    return " ".join(dict.fromkeys(names)) or "the launch command"


def runs_a_shell(command: Command) -> bool:
    return command.name in (*SHELLS, "sbatch") or command.name.endswith(SHELL_SUFFIXES)


def launcher_of(words: tuple[str, ...]) -> tuple[str, tuple[str, ...]] | None:
    """The reader for a launcher that we know, and the words to give it."""
    name = os.path.basename(words[0]) if words else ""
    words = python.without_options(words[1:]) if python.is_interpreter(name) else (name, *words[1:])
    words = (os.path.basename(words[0]), *words[1:]) if words else ()  # python /venv/bin/torchrun
    return next(((reader, words[len(key) :]) for key, reader in _LAUNCHERS.items() if words[: len(key)] == key), None)


def _launch(command: Command) -> Launch:
    words, scope = command.words, command.scope
    if found := launcher_of(words):
        module, _, function = found[0].partition(".")
        launch: Launch = getattr(import_module(f"{__name__}.{module}"), function)(found[1], scope)
        return launch
    if python.is_interpreter(command.name):
        return python.read(words[1:], scope)
    if command.name.endswith(".py"):
        return python.read(words, scope)
    text = f"{command.name} is no launcher that preflight knows, so only its arguments were read"
    return Launch(JobSpec(notes=(Note(text if words else "the launch command names no program"),)), words, False)


def _with_tasks(launcher: JobSpec, command: Command) -> JobSpec:
    """Under `srun` or `mpirun`, the tasks are the ranks unless each one runs a launcher."""
    if command.tasks is None:
        return launcher
    if launcher.value("launch.launcher") in ("none", None):
        return merge(launcher, command.tasks)
    copies = command.tasks.settings.get("launch.nproc")
    if not copies or copies.origin != "stated" or copies.value == 1:
        return launcher
    text = f"{copies.source} starts {copies.value} copies of {command.name} on each node, each with its own ranks"
    return replace(launcher, notes=(*launcher.notes, Note(text, "start one task per node: --ntasks-per-node=1")))
