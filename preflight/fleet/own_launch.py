"""What the fleet's own launch says about the job, and the marks that it leaves on the machine."""

import os
from contextlib import suppress
from dataclasses import replace

import psutil

from preflight.fleet.rank_info import RankInfo
from preflight.records.machine import Machine
from preflight.records.settings import Setting
from preflight.records.source import Source
from preflight.records.spec import JobSpec

SOURCE = "the fleet's launch"
_TORCHRUN = ("torchrun", "torch.distributed.run")


def with_fleet_shape(spec: JobSpec, rank: RankInfo) -> JobSpec:
    """Give the fleet's shape to a job that has none. One process on a node says nothing of the job's ranks."""
    shape = {"launch.nnodes": rank.nodes, "launch.nproc": rank.processes // rank.nodes}
    settings = {
        key: Setting(count, "guessed", Source("environment", SOURCE)) for key, count in shape.items() if count > 1
    }
    return replace(spec, settings=settings | dict(spec.settings)) if spec.sources else spec


def without_own_traces(machine: Machine, rank: RankInfo, open_files: int | None) -> Machine:
    """Undo what the fleet did to the machine: its ports, and its raising of the limit that was `open_files`."""
    if open_files:
        machine = replace(machine, limits=replace(machine.limits, open_files=open_files))
    if machine.network.busy_ports is None:
        return machine
    ours = {rank.port, *_torchrun_ports()}
    busy = tuple(port for port in machine.network.busy_ports if port not in ours)
    return replace(machine, network=replace(machine.network, busy_ports=busy))


def _torchrun_ports() -> list[int]:
    with suppress(psutil.Error, OSError):
        parent = psutil.Process(os.getppid())
        if any(word.endswith(_TORCHRUN) for word in parent.cmdline()):
            connections = getattr(parent, "net_connections", None) or parent.connections  # renamed in psutil 6
            return [one.laddr.port for one in connections("tcp") if one.laddr]
    return []
