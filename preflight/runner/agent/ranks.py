"""Which rank a process is, and the variables that launchers tell it by."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Callable

from ..events import RankJoined, RankKilled, RankResigned, RankSkipped, RanksLaunched
from . import barrier
from .channel import RANK, local_rank, send, settings

at_end: list[Callable[[], None]] = []  # a rank's last reports. `atexit` does not run in what multiprocessing starts


def end() -> None:
    """Send the last reports of a rank that is ending by itself."""
    while at_end:
        at_end.pop()()


def join_by_variables() -> None:
    """Become the rank that the launcher named. A process that a rank started has the same variables, and stays its."""
    named = os.environ.get("LOCAL_RANK", "")
    if named.isdecimal() and int(named) != local_rank():
        join(int(named))


def join(rank: int, inherited_bytes: int = 0) -> None:
    """Make this process a rank. `inherited_bytes` is the RAM that it shares with the parent that forked it."""
    os.environ[RANK] = str(rank)
    if rank >= settings().watched_ranks:
        send(RankSkipped())
        os._exit(0)  # launchers end the whole job for any other code
    barrier.arrive(rank)
    send(RankJoined(inherited_bytes))
    if rank > 0:  # its tracebacks would be mixed into the first rank's
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)


def join_if_alone() -> None:
    """A script that trains, and that no launcher gave a rank, is the first."""
    if local_rank() is None:
        join(0)


def become_launcher(nproc: int, start_method: str | None = None) -> int:
    """Announce that this process starts a node's ranks, and return how many of them are to run."""
    send(RankResigned())
    if local_rank():  # we started two copies of a script that starts its own ranks
        os._exit(0)
    os.environ.pop(RANK, None)
    os.environ.pop("LOCAL_RANK", None)
    send(RanksLaunched(nproc, start_method))
    watched = min(nproc, settings().watched_ranks)
    barrier.expect(watched)
    return watched


def variables(launcher: str, rank: int, nproc: int, nnodes: int) -> dict[str, str]:
    """Return what `launcher` sets for a rank of the first node. Any but srun and mpirun is taken for torchrun."""
    world = nproc * nnodes
    values: dict[str, object] = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": nproc}
    values.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=29500)  # nothing listens: the process groups are stand-ins
    if launcher == "srun":
        values.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID=0, SLURM_NTASKS=world)
        values.update(SLURM_NTASKS_PER_NODE=nproc, SLURM_NNODES=nnodes)
    elif launcher == "mpirun":
        sizes = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": world, "LOCAL_SIZE": nproc}
        values.update({"OMPI_COMM_WORLD_" + name: value for name, value in sizes.items()})
    else:
        values.update(GROUP_RANK=0, GROUP_WORLD_SIZE=nnodes, ROLE_NAME="default", ROLE_RANK=rank, ROLE_WORLD_SIZE=world)
        values.update(TORCHELASTIC_RUN_ID="none", TORCHELASTIC_RESTART_COUNT=0, TORCHELASTIC_MAX_RESTARTS=0)
    return {name: str(value) for name, value in values.items()}


def run(command: Sequence[str], launcher: str, nproc: int, nnodes: int) -> int:
    """Run the watched ranks of a command to their end, and return the first one's exit code as a shell would."""
    import subprocess

    watched = become_launcher(nproc)
    processes = []
    for rank in range(watched):
        words = [word.replace("${local_rank}", str(rank)) for word in command]  # torch.distributed.launch's macro
        processes.append(subprocess.Popen(words, env={**os.environ, **variables(launcher, rank, nproc, nnodes)}))
    barrier.expect_processes([process.pid for process in processes])
    status = processes[0].wait()
    if status == 0:
        for process in processes[1:]:
            process.wait()
    if status < 0:
        send(RankKilled(-status))
        return 128 - status
    return status
