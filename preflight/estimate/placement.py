"""The machine as the job will find it: with its variables, and with what it asks of its scheduler."""

from dataclasses import replace
from typing import NamedTuple

from preflight.records.gpu import MAX_GPUS, Gpu
from preflight.records.host import Memory, Network, Shm
from preflight.records.machine import Machine
from preflight.records.reading import Reading
from preflight.records.software import Python, Torch
from preflight.records.units import UNLIMITED

REQUESTED = "resources.memory"  # the `limit_source` of a limit that the job itself asks for


class Placement(NamedTuple):
    machine: Machine
    runs_elsewhere: bool


def place(machine: Machine, reading: Reading, is_local: bool, python_chosen: bool) -> Placement:
    # Only an sbatch script can be checking itself, from inside the allocation that it asked for.
    gets_its_own = reading.scheduler in ("kubernetes", "docker") or (reading.scheduler and machine.is_snapshot)
    allocated = _is_allocation(machine) and not gets_its_own
    submits = is_local and reading.scheduler in ("slurm", "kubernetes") and not allocated
    lacks_gpus = reading.scheduler and not allocated and reading.value("resources.gpus") and machine.gpus == ()
    runs_elsewhere = bool(reading.sources and (submits or lacks_gpus or machine.login_node))
    if runs_elsewhere:
        machine = _without_hardware(machine)
    if is_local and reading.scheduler in ("kubernetes", "docker"):
        machine = replace(machine, env={}, disks=None, network=Network())  # the container has its own
        if not python_chosen:
            machine = replace(machine, python=Python(), torch=Torch(), extensions=None, jit=None)
    if reading.scheduler:
        machine = replace(machine, runtime=reading.scheduler)
    machine = _with_requests(machine, reading, allocated)
    if variables := reading.value("launch.env"):
        machine = replace(machine, env={**(machine.env or {}), **variables})
    return Placement(machine, runs_elsewhere)


def _is_allocation(machine: Machine) -> bool:
    limited = machine.memory.limit not in (None, UNLIMITED)
    return "SLURM_JOB_ID" in (machine.env or {}) or (machine.runtime in ("slurm", "kubernetes") and limited)


def _without_hardware(machine: Machine) -> Machine:
    """Only the software is shared with the node that will run the job."""
    env = {name: value for name, value in (machine.env or {}).items() if not name.endswith("_VISIBLE_DEVICES")}
    return Machine(
        hostname=machine.hostname,
        taken_at=machine.taken_at,
        platform="linux",
        runtime="slurm" if machine.login_node else machine.runtime,
        login_node=machine.login_node,
        python=machine.python,
        torch=machine.torch,
        extensions=machine.extensions,
        env=env,
    )


def _with_requests(machine: Machine, reading: Reading, allocated: bool) -> Machine:
    memory, shm, gpus, cpus = (reading.value(f"resources.{name}") for name in ("memory", "shm", "gpus", "cpus"))

    def applies(asked: float | None, present: float | None) -> bool:
        return asked is not None and (not allocated or present is None or asked < present)

    if memory and applies(memory, machine.memory.limit):
        # A container on this machine cannot have more RAM than there is, whatever it asks for.
        ram = machine.memory if allocated or reading.scheduler == "docker" else Memory(swap=0)
        headroom = min(memory, ram.limit_available or memory) if allocated else None
        machine = replace(machine, memory=replace(ram, limit=memory, limit_available=headroom, limit_source=REQUESTED))
    if applies(shm, machine.shm.size):
        machine = replace(machine, shm=Shm(shm, shm))
    if cpus and applies(cpus, machine.cpus):
        machine = replace(machine, cpus=cpus)
    if applies(gpus, None if machine.visible_gpus is None else len(machine.visible_gpus)):
        machine = _with_gpus(machine, min(gpus, MAX_GPUS), on_this_machine=reading.scheduler == "docker")
    return machine


def _with_gpus(machine: Machine, count: int, on_this_machine: bool) -> Machine:
    present = machine.visible_gpus or ()
    if not (on_this_machine and present):
        present += (replace(present[0], uuid=None) if present else Gpu(),) * (count - len(present))
    env = {name: value for name, value in (machine.env or {}).items() if name != "CUDA_VISIBLE_DEVICES"}
    return replace(machine, gpus=present[:count], env=env)
