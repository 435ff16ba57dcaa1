"""Starting one rank as its launcher would."""

import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

from preflight.job.commands.launchers import split_command
from preflight.live.child import run_agent
from preflight.live.interpreter import local_python
from preflight.records.context import Context
from preflight.records.errors import InputError
from preflight.records.job import Job
from preflight.records.versions import release

ACCELERATE_SECONDS = 300.0


class Rank(NamedTuple):
    python: tuple[str, ...]
    program: tuple[str, ...]  # the script and its arguments, as the user gave them
    argv: tuple[str, ...]  # with what the launcher adds
    variables: dict[str, str]


def first_rank(ctx: Context, command: Sequence[str], chosen_python: str | None) -> Rank:
    split = split_command(command)
    program = split.argv
    name_words = 2 if program[0] in ("-m", "-c") else 1
    if len(program) < name_words or (name_words == 1 and not os.path.exists(program[0])):
        raise InputError(f"{program[0]}: no such script; check the path and the working directory")
    if split.wrapper and not chosen_python:
        python = (*split.wrapper, split.python or "python")
    else:
        python = (chosen_python or split.python or _python_beside(ctx),)
    flag = split.local_rank_flag
    if flag == "--local-rank" and () < release(ctx.machine.torch.version) < (2,):
        flag = "--local_rank"
    argv = (*program[:name_words], *([f"{flag}=0"] if flag else []), *program[name_words:])
    variables = {**_launcher_variables(ctx.job), **ctx.job.launch.env, **split.variables}
    if ctx.job.launch.launcher == "accelerate":
        variables = _accelerate_variables(python, command, variables) | variables
    return Rank(python, program, argv, variables)


def _python_beside(ctx: Context) -> str:
    """The launcher's own interpreter. A machine file's is not ours to run, so then it is looked up here."""
    if not ctx.is_local and ctx.job.spec.python:
        from preflight.machine.software.interpreter import find_interpreter

        if found := find_interpreter(ctx.job.spec.python, os.environ, may_run=True):
            return found
    return local_python(ctx, None)


def _launcher_variables(job: Job) -> dict[str, str]:
    launch, world = job.launch, job.world_size
    if world == 1 and launch.launcher in ("none", "accelerate", None):
        return {}
    values: dict[str, object] = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": launch.nproc}
    values |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port()}
    if launch.launcher == "srun":
        values |= {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0, "SLURM_NTASKS": world}
        values |= {"SLURM_NTASKS_PER_NODE": launch.nproc, "SLURM_NNODES": launch.nnodes}
    elif launch.launcher == "mpirun":
        sizes = {"RANK": 0, "LOCAL_RANK": 0, "SIZE": world, "LOCAL_SIZE": launch.nproc}
        values |= {f"OMPI_COMM_WORLD_{name}": value for name, value in sizes.items()}
    elif launch.launcher == "deepspeed":
        values |= {"LOCAL_SIZE": launch.nproc, "CROSS_RANK": 0, "CROSS_SIZE": launch.nnodes}
    elif launch.launcher != "none":  # the others start their ranks through torchrun
        values |= {"GROUP_RANK": 0, "GROUP_WORLD_SIZE": launch.nnodes, "ROLE_RANK": 0, "ROLE_WORLD_SIZE": world}
        values |= {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": 0}
        if launch.nproc > 1:
            values["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", 1)
    return {name: str(value) for name, value in values.items()}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _accelerate_variables(python: Sequence[str], command: Sequence[str], variables: dict[str, str]) -> dict[str, str]:
    """accelerate hands precision and sharding to its ranks in dozens of variables, so it is asked for them."""
    ends = ("launch", "accelerate-launch", "accelerate.commands.launch")
    start = next((at + 1 for at, word in enumerate(command) if os.path.basename(word) in ends), 0)
    ending = run_agent(python, "accelerate_launch", command[start:], ACCELERATE_SECONDS, variables)
    if not ending.results:
        raise InputError(f"accelerate did not accept the launch command: {ending.failure}; try it with torchrun")
    return ending.results[0]
