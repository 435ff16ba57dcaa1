"""What a launcher's variables say when we are called inside a rank."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from preflight.records.source import Source
from preflight.records.spec import JobSpec, Origin, Setting

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps from here up

_COUNT_OPTIONS = {"torchrun": "--nproc_per_node=", "deepspeed": "--num_gpus=", "srun": "--ntasks-per-node="}


class _Rank(NamedTuple):
    launcher: str | None
    local_rank: int
    nproc: int
    nnodes: int
    source: str
    origin: Origin = "stated"


def read_rank(environ: Mapping[str, str], so_far: JobSpec, has_command: bool = False) -> JobSpec:
    if so_far.is_submitted:
        return JobSpec()  # a job of its own, which has nothing to do with a rank that we may be in
    rank, task = _torch_rank(environ), _mpi_task(environ) or _slurm_task(environ)
    launcher = so_far.value("launch.launcher")
    # A job script that is only given as a config may be the one that has started this very rank.
    has_run = not has_command and (launcher in ("srun", "mpirun") or (rank and rank.origin == "stated"))
    if launcher not in (None, "none") and not has_run:
        return JobSpec()  # the ranks are yet to be started, so the command's count and port are what matters
    if rank is None or (task and rank.origin == "guessed"):
        if task and task.nproc == 1 and so_far.value("launch.nproc") not in (None, 1):
            return JobSpec()  # one task for each node, which will start that node's ranks
        rank = task
    if rank is None:
        return JobSpec()
    if rank.nproc == 1 and not so_far.sources:
        return JobSpec(local_rank=0)  # the machine alone is being checked
    values = {"launch.nproc": rank.nproc, "launch.nnodes": rank.nnodes, "launch.launcher": rank.launcher}
    settings = {
        key: Setting(value, rank.origin, Source("environment", rank.source)) for key, value in values.items() if value
    }
    lead = _COUNT_OPTIONS.get(rank.launcher or "")
    return JobSpec(
        settings,
        sources=(Source("environment", f"the variables of {rank.launcher or 'the launcher'}"),),
        spellings={"launch.nproc": lambda value, job: f"{lead}{value}"} if lead else {},
        local_rank=rank.local_rank,
    )


def _number(environ: Mapping[str, str], *names: str) -> int | None:
    """The first of these variables that holds one."""
    texts = (environ.get(name, "").strip() for name in names)
    return next((int(text) for text in texts if re.fullmatch(r"[0-9]{1,10}", text)), None)


def _torch_rank(environ: Mapping[str, str]) -> _Rank | None:
    """accelerate starts its ranks through torchrun or deepspeed. Kubeflow sets all but LOCAL_RANK for a whole pod."""
    local_rank, world = _number(environ, "LOCAL_RANK"), _number(environ, "WORLD_SIZE")
    for name, launcher in (("LOCAL_WORLD_SIZE", "torchrun"), ("LOCAL_SIZE", "deepspeed")):
        if local_rank is not None and (nproc := _number(environ, name)):
            nnodes = _number(environ, "GROUP_WORLD_SIZE", "CROSS_SIZE") or -(-(world or 1) // nproc)
            return _Rank(launcher, local_rank, nproc, nnodes, name)
    if local_rank is None or not world:
        return None
    return _Rank(None, local_rank, world, 1, "WORLD_SIZE", "guessed")


def _slurm_task(environ: Mapping[str, str]) -> _Rank | None:
    """A batch script and an interactive shell also look like task 0, but they are not ranks."""
    local_rank, step = _number(environ, "SLURM_LOCALID"), _number(environ, "SLURM_STEP_ID", "SLURM_STEPID")
    in_step = step < FIRST_SPECIAL_STEP if step is not None else bool(local_rank or _number(environ, "SLURM_PROCID"))
    if local_rank is None or not in_step or "SLURM_PTY_PORT" in environ:
        return None
    nnodes = _number(environ, "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES") or 1
    for name in ("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"):
        if nproc := _tasks_on(_number(environ, "SLURM_NODEID") or 0, environ.get(name, "")):
            return _Rank("srun", local_rank, nproc, nnodes, name)
    tasks = _number(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1
    return _Rank("srun", local_rank, -(-tasks // nnodes), nnodes, "SLURM_NTASKS")


def _tasks_on(node: int, counts: str) -> int:
    """`4(x2),3` is four tasks on nodes 0 and 1, and three on node 2."""
    groups = re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", counts)
    for tasks, nodes in groups:
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return int(groups[-1][0]) if groups else 0


def _mpi_task(environ: Mapping[str, str]) -> _Rank | None:
    for rank_name, size_name in (
        ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ):
        local_rank, nproc = _number(environ, rank_name), _number(environ, size_name)
        if local_rank is not None and nproc:
            world = _number(environ, "OMPI_COMM_WORLD_SIZE", "PMI_SIZE") or nproc
            return _Rank("mpirun", local_rank, nproc, -(-world // nproc), size_name)
    return None
