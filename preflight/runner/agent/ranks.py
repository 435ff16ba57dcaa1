"""Which rank a process is, and the variables that launchers tell it by."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Callable

from ..events import RankJoined, RankKilled, RankResigned, RankSkipped, RanksLaunched
from . import barrier
from .channel import RANK, local_rank, send, settings

at_end: list[Callable[[], None]] = []  # a rank's last reports. `atexit` does not run in what multiprocessing starts
on_flush: list[Callable[[], None]] = []  # those that it also sends before it holds still


def flush() -> None:
    """Send what has been gathered since the last step."""
    for report in on_flush:
        report()


def end() -> None:
    """Send the last reports of a rank that is ending by itself."""
    flush()
    on_flush.clear()
    while at_end:
        at_end.pop()()


def join_by_variables() -> None:
    """Become the rank that the launcher named. A process that a rank started has the same variables, and stays its."""
    named = os.environ.get("LOCAL_RANK", "")
    if named.isdecimal() and int(named) != local_rank():
        join(int(named), _nproc_by_variables())


def _nproc_by_variables() -> int:
    for name, nodes in (("LOCAL_WORLD_SIZE", 1), ("LOCAL_SIZE", 1), ("WORLD_SIZE", settings().nnodes)):
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name]) // nodes
    return 2


def watched(nproc: int) -> list[int]:
    """Return the local ranks that run. The second is the last, since a pipeline's last stage is the largest."""
    last = min(nproc, max(settings().cards or nproc, 2)) - 1
    return [0, last][: min(settings().watched_ranks, max(nproc, 1))]


def join(rank: int, nproc: int, inherited_bytes: int = 0) -> None:
    """Make this process a rank. `inherited_bytes` is the RAM that it shares with the parent that forked it."""
    os.environ[RANK] = str(rank)
    if rank not in watched(max(nproc, 2)):
        send(RankSkipped())
        os._exit(0)  # launchers end the whole job for any other code
    barrier.arrive()
    send(RankJoined(inherited_bytes))
    if rank > 0:  # its tracebacks would be mixed into the first rank's
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)


def join_if_alone() -> None:
    """A script that trains, and that no launcher gave a rank, is the first."""
    if local_rank() is None:
        join(0, 1)


def become_launcher(nproc: int, start_method: str | None = None) -> list[int]:
    """Announce that this process starts a node's ranks, and return those of them that are to run."""
    send(RankResigned())
    if local_rank():  # we started two copies of a script that starts its own ranks
        os._exit(0)
    os.environ.pop(RANK, None)
    os.environ.pop("LOCAL_RANK", None)
    send(RanksLaunched(nproc, start_method))
    barrier.expect(len(watched(nproc)))
    return watched(nproc)


def variables(launcher: str, rank: int, nproc: int, nnodes: int) -> dict[str, str]:
    """Return what `launcher` sets for a local rank. Any but srun and mpirun is taken for torchrun.

    The first rank is that of the first node, and any other is of the last node.
    """
    world, node = nproc * nnodes, nnodes - 1 if rank else 0
    number = node * nproc + rank
    values: dict[str, object] = {"RANK": number, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": nproc}
    values.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=29500)  # nothing listens: the process groups are stand-ins
    if launcher == "srun":
        values.update(SLURM_PROCID=number, SLURM_LOCALID=rank, SLURM_NODEID=node, SLURM_NTASKS=world)
        values.update(SLURM_NTASKS_PER_NODE=nproc, SLURM_NNODES=nnodes)
    elif launcher == "mpirun":
        sizes = {"RANK": number, "LOCAL_RANK": rank, "SIZE": world, "LOCAL_SIZE": nproc}
        values.update({"OMPI_COMM_WORLD_" + name: value for name, value in sizes.items()})
    else:
        values.update(GROUP_RANK=node, GROUP_WORLD_SIZE=nnodes)
        values.update(ROLE_NAME="default", ROLE_RANK=number, ROLE_WORLD_SIZE=world)
        values.update(TORCHELASTIC_RUN_ID="none", TORCHELASTIC_RESTART_COUNT=0, TORCHELASTIC_MAX_RESTARTS=0)
    return {name: str(value) for name, value in values.items()}


def run(command: Sequence[str], launcher: str, nproc: int, nnodes: int) -> int:
    """Run the watched ranks of a command to their end, and return the first one's exit code as a shell would."""
    import subprocess

    processes = []
    for rank in become_launcher(nproc):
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
