"""What a launcher's variables say when we are called inside a rank."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from preflight.records.settings import Origin, Setting
from preflight.records.source import Source
from preflight.records.spec import JobSpec

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps from here up

_COUNT_OPTIONS = {"torchrun": "--nproc_per_node=", "deepspeed": "--num_gpus=", "srun": "--ntasks-per-node="}
_MPI_VARIABLES = {"OMPI_COMM_WORLD_LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALRANKID": "MPI_LOCALNRANKS"}


class RunningRank(NamedTuple):
    """This process's place among those that a launcher has started."""

    launcher: str | None  # None: the variables were set by hand, and do not say how ranks lie on nodes
    local_rank: int
    nproc: int  # on this node
    node: int
    nnodes: int
    processes: int  # on all nodes
    variable: str  # the one that gave `nproc`


def read_rank(environ: Mapping[str, str], so_far: JobSpec, has_command: bool = False) -> JobSpec:
    """Return the ranks of the launch that we are in, unless the job describes one that is yet to start."""
    rank = None if so_far.is_submitted else _rank_of_job(environ, so_far, has_command)
    if rank is None:
        return JobSpec()
    if rank.nproc == 1 and not so_far.sources:
        return JobSpec(local_rank=0)  # the machine alone is being checked
    origin: Origin = "stated" if rank.launcher else "guessed"
    values = {"launch.nproc": rank.nproc, "launch.nnodes": rank.nnodes, "launch.launcher": rank.launcher}
    source = Source("environment", rank.variable)
    lead = _COUNT_OPTIONS.get(rank.launcher or "")
    return JobSpec(
        {key: Setting(value, origin, source) for key, value in values.items() if value},
        sources=(Source("environment", f"the variables of {rank.launcher or 'the launcher'}"),),
        spellings={"launch.nproc": lambda value, job: f"{lead}{value}"} if lead else {},
        local_rank=rank.local_rank,
    )


def _rank_of_job(environ: Mapping[str, str], so_far: JobSpec, has_command: bool) -> RunningRank | None:
    rank, task = torch_rank(environ), _mpi_task(environ) or slurm_task(environ)
    launcher = so_far.value("launch.launcher")
    # A job script that is only given as a config may be the one that has started this very rank.
    has_run = not has_command and (launcher in ("srun", "mpirun") or rank is not None)
    if launcher not in (None, "none") and not has_run:
        return None  # the ranks are yet to be started, so the command's count and port are what matters
    if rank or not task:
        return rank or _set_by_hand(environ)
    starts_its_own = task.nproc == 1 and so_far.value("launch.nproc") not in (None, 1)
    return None if starts_its_own else task


def _number(environ: Mapping[str, str], *names: str) -> int | None:
    """Return the first of these variables that holds a number."""
    texts = (environ.get(name, "").strip() for name in names)
    return next((int(text) for text in texts if re.fullmatch(r"[0-9]{1,10}", text)), None)


def torch_rank(environ: Mapping[str, str]) -> RunningRank | None:
    """Read the variables of torchrun or deepspeed, through which accelerate starts its ranks too."""
    local_rank = _number(environ, "LOCAL_RANK")
    for name, launcher in (("LOCAL_WORLD_SIZE", "torchrun"), ("LOCAL_SIZE", "deepspeed")):
        if local_rank is not None and (nproc := _number(environ, name)):
            world = _number(environ, "WORLD_SIZE") or nproc
            nnodes = _number(environ, "GROUP_WORLD_SIZE", "CROSS_SIZE") or -(-world // nproc)
            node = _number(environ, "GROUP_RANK", "CROSS_RANK")
            if node is None:
                node = (_number(environ, "RANK") or 0) // nproc
            return RunningRank(launcher, local_rank, nproc, node, nnodes, world, name)
    return None


def _set_by_hand(environ: Mapping[str, str]) -> RunningRank | None:
    """Kubeflow sets all but LOCAL_RANK for a whole pod, which is no rank yet."""
    local_rank, world = _number(environ, "LOCAL_RANK"), _number(environ, "WORLD_SIZE")
    if local_rank is None or not world:
        return None
    return RunningRank(None, local_rank, world, 0, 1, world, "WORLD_SIZE")


def slurm_task(environ: Mapping[str, str], is_expected: bool = False) -> RunningRank | None:
    """Read the variables of srun. A batch script and an interactive shell also look like task 0, but are no ranks.

    `is_expected`: we should be in a task, so one without the number of its step is taken for one.
    """
    local_rank, task = _number(environ, "SLURM_LOCALID"), _number(environ, "SLURM_PROCID")
    step = _number(environ, "SLURM_STEP_ID", "SLURM_STEPID")
    if step is not None:
        in_step = step < FIRST_SPECIAL_STEP
    else:
        in_step = bool(local_rank or task) or (is_expected and environ.get("ENVIRONMENT") != "BATCH")
    if not in_step or "SLURM_PTY_PORT" in environ or (task if is_expected else local_rank) is None:
        return None
    tasks = _number(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1
    nnodes = _number(environ, "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES") or 1
    node = _number(environ, "SLURM_NODEID") or 0
    for name in ("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"):
        if nproc := _tasks_on(node, environ.get(name, "")):
            return RunningRank("srun", local_rank or 0, nproc, node, nnodes, tasks, name)
    return RunningRank("srun", local_rank or 0, -(-tasks // nnodes), node, nnodes, tasks, "SLURM_NTASKS")


def _tasks_on(node: int, counts: str) -> int:
    """`4(x2),3` is four tasks on nodes 0 and 1, and three on node 2."""
    groups = re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", counts)
    for tasks, nodes in groups:
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return int(groups[-1][0]) if groups else 0


def _mpi_task(environ: Mapping[str, str]) -> RunningRank | None:
    for rank_name, size_name in _MPI_VARIABLES.items():
        local_rank, nproc = _number(environ, rank_name), _number(environ, size_name)
        if local_rank is not None and nproc:
            world = _number(environ, "OMPI_COMM_WORLD_SIZE", "PMI_SIZE") or nproc
            node = (_number(environ, "OMPI_COMM_WORLD_RANK", "PMI_RANK") or 0) // nproc
            return RunningRank("mpirun", local_rank, nproc, node, -(-world // nproc), world, size_name)
    return None
