"""Launch commands, read and never run. Each launcher has a module with a function `read(words, scope)`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from preflight.job.commands.launchers import python
from preflight.job.commands.launchers.builder import LauncherReading
from preflight.job.commands.launchers.prefixes import Command
from preflight.job.commands.launchers.recognise import find_program, known_command, runs_a_shell
from preflight.job.merge import merge
from preflight.job.scope import Scope
from preflight.records.allocation import Count
from preflight.records.errors import InputError
from preflight.records.settings import Note
from preflight.records.source import Source
from preflight.records.spec import JobSpec


class RankCommand(NamedTuple):
    """What one rank of a launch command runs."""

    python: str | None  # the interpreter, where the command names one
    variables: Mapping[str, str]  # set by prefixes and by the launcher's options
    argv: tuple[str, ...]  # for Python: the script, or `-m` and a module, then their arguments
    local_rank_flag: str | None  # the launcher puts `FLAG=N` before the script's own arguments
    wrapper: tuple[str, ...] = ()  # `uv run`, `apptainer exec --nv image.sif`: the words to put before `python`


def split_command(command: Sequence[str]) -> RankCommand:
    """Return what one rank runs. Raises InputError where that is not a Python program that we can name."""
    inner = find_program(Command(tuple(command), Scope.of_this_host()))
    launch = None if runs_a_shell(inner) else _launch(inner)
    if not launch or not launch.uses_python or not launch.program or inner.request.scheduler == "docker":
        raise InputError("the launch command names no Python script; give the line that starts it: torchrun train.py")
    variables = {**inner.scope.exported, **(launch.spec.value("launch.env") or {})}
    interpreter = inner.words[0] if python.is_interpreter(inner.name) else None
    return RankCommand(interpreter, variables, launch.program, launch.local_rank_flag, inner.wrapper)


def read_launch(command: Command) -> JobSpec:
    """Return the job of a command that is no shell, and whose prefixes are gone."""
    from preflight.job.commands.launchers.arguments import read_program
    from preflight.job.commands.launchers.surroundings import read_surroundings

    launch = _launch(command)
    started = _with_tasks(launch.spec, command)
    program = read_program(launch._replace(spec=started), command)
    label = JobSpec(sources=(Source("command", command.scope.file or _label(command, launch)),))
    names_python = python.is_interpreter(command.name) or bool(known_command(command.words))
    spec = merge(label, read_surroundings(command, names_python), merge(program, started))
    return _with_whole_node(_with_expected_counts(spec, merge(program, launch.spec)))


def _launch(command: Command) -> LauncherReading:
    words, scope = command.words, command.scope
    if known := known_command(words):
        return known.read(scope)
    if python.is_interpreter(command.name):
        return python.read(words[1:], scope)
    if command.name.endswith(".py"):
        return python.read(words, scope)
    text = f"{command.name} is no launcher that preflight knows, so only its arguments were read"
    return LauncherReading(
        JobSpec(notes=(Note(text if words else "the launch command names no program"),)), words, False
    )


def _label(command: Command, launch: LauncherReading) -> str:
    """Name a command briefly: `torchrun train.py`."""
    launcher = launch.spec.value("launch.launcher")
    if launch.subcommand:
        return f"{launch.subcommand.program} {launch.subcommand.name}".strip()
    name = command.name if launcher in (None, "none") else launcher
    script = next((word for word in launch.program[:2] if word != "-m"), name)
    if launch.uses_python and script != name and script in command.words[1:] and "\n" not in script:
        return f"{name} {script}"
    return name or "the launch command"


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


def _with_expected_counts(spec: JobSpec, inside: JobSpec) -> JobSpec:
    """Keep the nodes and ranks that the launcher or the trainer expects, which Slurm's own numbers replace."""
    if spec.allocation is None:
        return spec
    nodes, ranks = _count(inside, "launch.nnodes"), _count(inside, "launch.nproc")
    return replace(spec, allocation=spec.allocation._replace(expected_nodes=nodes, expected_ranks=ranks))


def _count(spec: JobSpec, key: str) -> Count | None:
    setting = spec.settings.get(key)
    if setting and setting.origin in ("stated", "framework") and isinstance(setting.value, int):
        return Count(setting.value, str(setting.source))
    return None


def _with_whole_node(spec: JobSpec) -> JobSpec:
    """Under `--exclusive`, more ranks than the GPUs that were asked for are no mistake."""
    gpus, ranks = spec.settings.get("resources.gpus"), spec.value("launch.nproc")
    if not gpus or gpus.origin != "guessed" or not isinstance(ranks, int) or ranks <= gpus.value:
        return spec
    return replace(spec, settings={key: one for key, one in spec.settings.items() if one is not gpus})
