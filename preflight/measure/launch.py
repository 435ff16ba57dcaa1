"""The user's launch command, made to start here, with the agent in every Python process."""

import os
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from preflight.job.commands.launchers import split_command
from preflight.job.commands.launchers.options import assignment
from preflight.job.commands.launchers.python import is_interpreter
from preflight.live.interpreter import local_python
from preflight.measure import stand_ins
from preflight.measure.agents.channel import FOLDER
from preflight.records.context import Context
from preflight.records.errors import InputError
from preflight.records.job import Job
from preflight.records.request import Request

_AGENTS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "agents")
SITE = os.path.join(_AGENTS, "site")
PATH_KEEPER = os.path.join(_AGENTS, "libagents.so")

# They describe this shell or this machine, and would mislead the job.
_NOT_INHERITED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PREFLIGHT_RANK")
_NEED_PRIVILEGES = ("apptainer", "singularity", "enroot", "sudo")


class LaunchPlan(NamedTuple):
    """What to run, and with what."""

    job: Job
    command: tuple[str, ...]
    python: str  # the interpreter that the job most likely uses
    env: dict[str, str]

    def variables(self, folder: str, base: dict[str, str]) -> dict[str, str]:
        """Return `base` with the variables that bring in the agent, which reports through `folder`."""
        added = {"PYTHONPATH": SITE, "PATH": stand_ins.write(folder, self.job)}
        if os.path.exists(PATH_KEEPER):  # by a link, since the loader splits its variable at spaces
            added["LD_PRELOAD"] = os.path.join(folder, os.path.basename(PATH_KEEPER))
            os.symlink(PATH_KEEPER, added["LD_PRELOAD"])
        lists = {name: os.pathsep.join(filter(None, [first, base.get(name)])) for name, first in added.items()}
        return base | lists | {FOLDER: folder, "PREFLIGHT_SITE": SITE}


def plan_launch(ctx: Context, request: Request, has_real_gpus: bool) -> LaunchPlan:
    """Raises InputError for a command that cannot start."""
    job = ctx.job
    python = local_python(ctx, request.python)
    hidden = (*_NOT_INHERITED, *job.launch.unset, *(() if has_real_gpus else ("CUDA_VISIBLE_DEVICES",)))
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    env |= stand_ins.slurm_variables(job) | dict(job.launch.env)
    folders = [env.get("PATH", os.defpath), os.path.dirname(python)]
    env["PATH"] = os.pathsep.join(reversed(folders) if request.python else folders)
    if job.launch.nproc > 1 and job.launch.launcher not in ("srun", "mpirun"):
        env.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    _refuse_missing_script(request.command)
    command = _runnable(request.command, python, bool(request.python), env["PATH"])
    if _lacks_its_launcher(job):
        command = (sys.executable, "-m", stand_ins.__name__, "ranks", *command)
    return LaunchPlan(job, command, python, env)


def refuse_containers(command: Sequence[str]) -> None:
    """Raise InputError for a program that cannot start in scratch space, which allows no mount and no setuid."""
    for word in command:
        if (name := os.path.basename(word)) in _NEED_PRIVILEGES:
            raise InputError(
                f"{name} cannot start while writes are diverted; run preflight inside it, or pass --keep-writes"
            )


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
    if not is_found and first not in stand_ins.NAMES:
        raise InputError(f"{first}: no such program; activate the job's environment, or name it with --python")
    return command
