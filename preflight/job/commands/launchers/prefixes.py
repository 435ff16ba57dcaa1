"""What stands before the launcher: variables, `srun`, containers, and programs that only run another."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from preflight.job.commands.launchers.options import Grammar, assignment, assignments, scan
from preflight.job.commands.launchers.python import is_interpreter, without_options
from preflight.job.merge import merge
from preflight.job.scope import Scope
from preflight.records.allocation import Allocation
from preflight.records.spec import JobSpec

MAX_PREFIXES = 32


class Command(NamedTuple):
    """A program's words, and all that its prefixes have added."""

    words: tuple[str, ...]
    scope: Scope
    request: JobSpec = JobSpec()  # what the prefixes ask of a scheduler
    tasks: JobSpec | None = None  # the copies of the command that `srun` or `mpirun` starts
    wrapper: tuple[str, ...] = ()  # the words of `uv run` and its kind, which pick a Python environment
    stdin: str | None = None  # a here-document

    @property
    def name(self) -> str:
        """The program, without its folder."""
        return os.path.basename(self.words[0]) if self.words else ""


class _Runner(NamedTuple):
    """A program that runs the rest of its arguments."""

    switches: str = ""  # its options that take no value
    operands: int = 0  # words of its own after the options, such as an image
    picks_python: bool = False


_UV = """frozen locked no_sync no_project isolated active no_dev all_extras all_groups all_packages offline exact
    no_editable no_cache no_default_groups no_build_isolation no_env_file no_config refresh q quiet v verbose n U
    upgrade managed_python no_managed_python native_tls no_progress s script"""
_APPTAINER = """nv nvccli rocm e cleanenv c contain C containall no_home writable_tmpfs w writable f fakeroot u userns
    compat i ipc p pid n net no_eval no_init no_umask no_privs unsquash sharens"""
_RUNNERS = {
    "exec": _Runner(),
    "command": _Runner("p"),
    "nohup": _Runner(),
    "time": _Runner("p v verbose a append portability"),
    "nice": _Runner("0 1 2 3 4 5 6 7 8 9"),
    "ionice": _Runner("t"),
    "setsid": _Runner("f fork w wait c"),
    "stdbuf": _Runner(),
    "tini": _Runner("s g v w"),
    "dumb-init": _Runner("c v"),
    "nvidia_entrypoint.sh": _Runner(),
    "unbuffer": _Runner("p"),
    "sudo": _Runner("E preserve_env H n b"),
    "timeout": _Runner("foreground preserve_status v verbose", operands=1),
    "taskset": _Runner("c cpu_list a", operands=1),
    "numactl": _Runner("l localalloc a all"),
    "nsys profile": _Runner(),
    "uvx": _Runner(_UV),
    "pipx run": _Runner(),
    "uv run": _Runner(_UV, picks_python=True),
    "poetry run": _Runner(picks_python=True),
    "pipenv run": _Runner(picks_python=True),
    "pdm run": _Runner(picks_python=True),
    "hatch run": _Runner(picks_python=True),
    "pixi run": _Runner("frozen locked clean_env", picks_python=True),
    **{
        f"{conda} run": _Runner("no_capture_output live_stream s v dev", picks_python=True)
        for conda in ("conda", "mamba", "micromamba")
    },
    **{
        f"{runtime} {verb}": _Runner(_APPTAINER, operands=1, picks_python=True)
        for runtime in ("apptainer", "singularity")
        for verb in ("exec", "run")
    },
}


def unwrap(command: Command) -> Command:
    """Return the command that is left once its variables and the programs that only run another are read."""
    for _ in range(MAX_PREFIXES):
        command = _without_variables(command)
        inner = without_prefix(command)
        if inner is None:
            break
        command = inner
    return command


def _without_variables(command: Command) -> Command:
    count = next((at for at, word in enumerate(command.words) if not assignment(word)), len(command.words))
    variables = assignments(command.words[:count])
    return command._replace(words=command.words[count:], scope=command.scope.exporting(variables)) if count else command


def without_prefix(command: Command) -> Command | None:
    """Return the command that its first program runs, or None if that is no prefix."""
    if is_interpreter(command.name) and (program := without_options(command.words[1:]))[:2] == ("-m", "preflight"):
        return command._replace(words=program[1:])
    for length in (3, 2, 1):
        name = " ".join((command.name, *command.words[1:length]))
        if name in _RUNNERS:
            return _run_by(name, command, len(name.split()))
        if name in _READERS:
            return _READERS[name](command, command.words[len(name.split()) :])
    return None


def _run_by(name: str, command: Command, start: int) -> Command:
    runner = _RUNNERS[name]
    is_uv = name == "uv run"
    switches = [*runner.switches.split(), *(["m", "module"] if is_uv else [])]
    scanned = scan(command.words[start:], Grammar(switches))
    rest = scanned.rest[runner.operands :]
    if not runner.picks_python:
        return command._replace(words=rest)
    own = command.words[: len(command.words) - len(rest)]
    if is_uv and scanned.options.keys() & {"m", "module"}:
        own, rest = tuple(word for word in own if word not in ("-m", "--module")), ("python", "-m", *rest)
    folder = next((scanned.options[key] for key in ("directory", "cwd", "pwd") if key in scanned.options), None)
    command = command._replace(scope=command.scope.entering(folder.value)) if folder else command
    listed = (part for key, option in scanned.in_order if key == "env" for part in re.split(r",(?=\w+=)", option.value))
    scope = command.scope.exporting(assignments(listed))
    return command._replace(words=rest, scope=scope._replace(python_wrapper=name), wrapper=command.wrapper + own)


def _env(command: Command, words: tuple[str, ...]) -> Command:
    scanned = scan(words, Grammar(("ignore_environment", "v"), {"i": "ignore_environment", "u": "unset", "C": "chdir"}))
    scope = command.scope
    if "ignore_environment" in scanned.options:
        scope = scope.without({*scope.inherited, *scope.exported, "CUDA_VISIBLE_DEVICES"})
    scope = scope.without([option.value for name, option in scanned.in_order if name == "unset"])
    if "chdir" in scanned.options:
        scope = scope.entering(scanned.options["chdir"].value)
    return command._replace(words=scanned.rest, scope=scope)


def _preflight(command: Command, words: tuple[str, ...]) -> Command:
    return command._replace(words=words[words.index("--") + 1 :] if "--" in words else ())


def _srun(command: Command, words: tuple[str, ...]) -> Command:
    from preflight.job.commands.launchers import slurm

    scanned = scan(words, slurm.SRUN)
    if not command.scope.variable("SLURM_JOB_ID") and (command.scope.file or not command.scope.is_local):
        # It may run inside an allocation that we are not shown, and take its nodes and GPUs from that.
        unknown = {name: f"${name}" for name in ("SLURM_JOB_ID", "SLURM_JOB_NUM_NODES")}
        command = command._replace(scope=command.scope._replace(inherited={**unknown, **command.scope.inherited}))
    tasks = slurm.read_tasks(scanned.options, command.scope)
    request, scope = slurm.read_request("srun", scanned.options, command.scope)
    if step := request.allocation:
        request = replace(request, allocation=_step_of(command, step, has_unknown_options=bool(scanned.unresolved)))
    if "container_image" in scanned.options:  # Pyxis
        scope = scope._replace(in_container=True, python_wrapper="srun --container-image")
    return command._replace(words=scanned.rest, scope=scope, request=merge(command.request, request), tasks=tasks)


def _step_of(command: Command, step: Allocation, has_unknown_options: bool) -> Allocation:
    """Add what the batch script around an `srun` says."""
    if has_unknown_options:
        step = Allocation(has_step=True)
    job = command.request.allocation
    if job is None:
        return step._replace(is_part=command.scope.variable("SLURM_JOB_ID") is not None and _is_smaller(step, command))
    fixed = (name for name in ("RANK", "LOCAL_RANK") if command.scope.exported.get(name, "").isdigit())
    asks_for_gpus = step.asks_for_gpus or job.asks_for_gpus
    step = step._replace(asks_for_gpus=asks_for_gpus, dos_file=job.dos_file, fixed_rank=next(fixed, None))
    return step._replace(is_part=_is_smaller(step, command), omits_nodes=job.omits_nodes and step.nodes is None)


def _is_smaller(step: Allocation, command: Command) -> bool:
    return str(step.nodes) != command.scope.variable("SLURM_JOB_NUM_NODES")


def _mpirun(command: Command, words: tuple[str, ...]) -> Command:
    from preflight.job.commands.launchers import mpi

    tasks, rest, scope = mpi.read(words, command.scope)
    request = command.request
    if job := request.allocation:  # mpirun, and not Slurm, lays out the tasks
        request = replace(request, allocation=job._replace(nodes=None, tasks_per_node=None, has_step=True))
    return command._replace(words=rest, scope=scope, request=request, tasks=tasks)


def _ray(command: Command, words: tuple[str, ...]) -> Command:
    """The job runs in the cluster's Python, with the folder and variables of its runtime environment."""
    scanned = scan(words, Grammar(("no_wait", "v", "verbose")))
    scope = command.scope._replace(python_wrapper="ray job submit")
    with suppress(KeyError, ValueError, RecursionError):
        runtime = json.loads(scanned.options["runtime_env_json"].value)
        if isinstance(runtime, dict) and isinstance(variables := runtime.get("env_vars"), dict):
            scope = scope.exporting({name: str(value) for name, value in variables.items()})
    if "working_dir" in scanned.options:
        scope = scope.entering(scanned.options["working_dir"].value)
    return command._replace(words=scanned.rest, scope=scope)


def _docker(command: Command, words: tuple[str, ...]) -> Command:
    from preflight.job.commands.launchers import docker

    request, inside, scope = docker.read(words, command.scope)
    return command._replace(words=inside, scope=scope, request=merge(command.request, request))


_READERS: dict[str, Callable[[Command, tuple[str, ...]], Command]] = {
    "env": _env,
    "preflight run": _preflight,
    "train-preflight run": _preflight,
    "srun": _srun,
    "mpirun": _mpirun,
    "ray job submit": _ray,
    "mpiexec": _mpirun,
    "docker run": _docker,
    "docker container run": _docker,
    "podman run": _docker,
}
