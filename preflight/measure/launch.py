"""The user's launch command, made to start here."""

import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from preflight.inputs import secrets
from preflight.interpreter import local_python
from preflight.job.commands.kinds import SHELL_SUFFIXES
from preflight.job.commands.launchers import split_command
from preflight.job.commands.launchers.options import assignment
from preflight.job.commands.launchers.python import is_interpreter
from preflight.records.context import Context
from preflight.records.errors import InputError
from preflight.records.job import Job
from preflight.records.request import Request
from preflight.runner.sandbox import programs
from preflight.runner.spec import Hardware, RankLayout, RunOptions, RunSpec

WATCHED_RANKS = 2
MOST_SCRIPT_LETTERS = 100_000

# They describe this shell or this machine, and would mislead the job.
_NOT_INHERITED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PREFLIGHT_RANK")
_LEAVE_THE_SANDBOX = ("apptainer", "singularity", "enroot", "docker", "podman", "sudo")


def run_spec(ctx: Context, request: Request, hardware: Hardware, options: RunOptions) -> RunSpec:
    """Describe a run of the request's command. Raises InputError for a command that cannot start."""
    if not (options.keep_writes and options.allow_network):
        _refuse_containers(request.command)
    has_real_gpus = hardware.gpu == "real"
    job = ctx.job
    python = local_python(ctx, request)
    hidden = (*_NOT_INHERITED, *job.launch.unset, *(() if has_real_gpus else ("CUDA_VISIBLE_DEVICES",)))
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    env |= _slurm_variables(job) | dict(job.launch.env)
    secrets.learn_variables(job.launch.env)
    secrets.learn([" ".join(request.command), *map(_start_of_job_script, request.command)])
    folders = [env.get("PATH", os.defpath), os.path.dirname(python)]
    env["PATH"] = os.pathsep.join(reversed(folders) if request.python else folders)
    if job.launch.nproc > 1 and job.launch.launcher not in ("srun", "mpirun"):
        env.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    _refuse_missing_script(request.command)
    command = _runnable(request.command, python, bool(request.python), env["PATH"])
    if _lacks_its_launcher(job):
        command = (sys.executable, "-m", programs.__name__, "ranks", *command)
    layout = RankLayout(job.launch.launcher, job.launch.nproc, job.launch.nnodes)
    watched = 1 if has_real_gpus and len(hardware.gpus) == 1 else WATCHED_RANKS
    return RunSpec(command, env, python, hardware, options, layout, watched)


def _start_of_job_script(word: str) -> str:
    if not (word.endswith(SHELL_SUFFIXES) and os.path.isfile(word)):
        return ""
    with suppress(OSError), open(word, encoding="utf-8", errors="replace") as file:
        return file.read(MOST_SCRIPT_LETTERS)
    return ""


def _slurm_variables(job: Job) -> dict[str, str]:
    """Return what a job script expects of Slurm, if it is one."""
    if job.scheduler != "slurm":
        return {}
    gpus = job.resources.gpus or job.launch.nproc
    values = {"JOB_ID": 0, "JOBID": 0, "JOB_NODELIST": "localhost", "NODELIST": "localhost", "SUBMIT_DIR": os.getcwd()}
    values |= {"NNODES": job.launch.nnodes, "JOB_NUM_NODES": job.launch.nnodes, "NODEID": 0, "PROCID": 0}
    values |= {"GPUS_ON_NODE": gpus, "GPUS_PER_NODE": gpus}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def _refuse_containers(command: Sequence[str]) -> None:
    """Raise InputError for a program that cannot start in the sandbox, which allows no mount, setuid or daemon."""
    for word in takewhile(lambda word: not word.endswith(".py"), command):
        if (name := os.path.basename(word)) in _LEAVE_THE_SANDBOX:
            cure = "run preflight inside it, or pass --keep-writes --allow-network"
            raise InputError(f"{name} cannot start in the sandbox; {cure}")


def _lacks_its_launcher(job: Job) -> bool:
    """`--nproc 4 -- python train.py` means four ranks of that script."""
    is_plain = job.launch.launcher in ("none", None) and job.launch.start_method == "exec"
    return is_plain and job.world_size > 1 and job.settings["launch.nproc"].source.kind in ("option", "job file")


def _refuse_missing_script(command: Sequence[str]) -> None:
    try:
        rank = split_command(command)
    except InputError:  # a shell script or a console script, which will speak for itself
        return
    script = rank.argv[0]
    changes_folder = rank.wrapper or command[0] == "env"
    if not script.startswith("-") and not changes_folder and not os.path.exists(script):
        raise InputError(f"{script}: no such script; check the path and the working directory")


def _runnable(command: tuple[str, ...], python: str, is_chosen: bool, path: str) -> tuple[str, ...]:
    """Put before the command what a shell or the user's habits would have supplied."""
    first = command[0]
    if assignment(first):
        return ("env", *command)
    is_found = shutil.which(first, path=path) is not None
    if is_interpreter(first) and (is_chosen or (not is_found and os.sep not in first)):
        return (python, *command[1:])
    if first.endswith(".py") and (is_chosen or not is_found):
        return (python, *command)
    if not is_found and os.path.isfile(first):
        return ("bash", *command)
    if not is_found and first not in programs.NAMES:
        raise InputError(f"{first}: no such program; activate the job's environment, or name it with --python")
    return command
