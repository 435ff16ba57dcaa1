"""The machine as the job will find it: with its variables, and with what it asks of its scheduler."""

from dataclasses import replace
from typing import NamedTuple

from preflight.records.cards import CardChoice
from preflight.records.gpu import MAX_GPUS, Gpu
from preflight.records.host import Memory, Network, Shm
from preflight.records.machine import Machine
from preflight.records.request import Request
from preflight.records.software import Python, Torch
from preflight.records.spec import JobSpec
from preflight.records.units import UNLIMITED

REQUESTED = "resources.memory"  # the `limit_source` of a limit that the job itself asks for


class Placement(NamedTuple):
    machine: Machine
    runs_elsewhere: bool


def place(machine: Machine, spec: JobSpec, request: Request) -> Placement:
    """Work out the machine that the job will get from the one that was read."""
    is_local, python_chosen = request.is_local, bool(request.python)
    if request.gpu:
        machine = _with_cards(machine, request.gpu, spec, keeps_host=bool(request.machine))
    # Only an sbatch script can be checking itself, from inside the allocation that it asked for.
    gets_its_own = spec.scheduler in ("kubernetes", "docker") or (spec.scheduler and machine.is_snapshot)
    allocated = _is_allocation(machine) and not gets_its_own
    submits = is_local and spec.scheduler in ("slurm", "kubernetes") and not allocated
    lacks_gpus = spec.scheduler and not allocated and spec.value("resources.gpus") and machine.gpus == ()
    runs_elsewhere = bool(spec.sources and (submits or lacks_gpus or machine.login_node))
    if runs_elsewhere:
        machine = _without_hardware(machine)
    if is_local and spec.scheduler in ("kubernetes", "docker"):
        machine = replace(machine, env={}, disks=None, network=Network())  # the container has its own
        if not python_chosen:
            machine = replace(machine, python=Python(), torch=Torch(), extensions=None, jit=None)
    if spec.scheduler:
        machine = replace(machine, runtime=spec.scheduler)
    machine = _with_requests(machine, spec, allocated)
    if variables := spec.value("launch.env"):
        machine = replace(machine, env={**(machine.env or {}), **variables})
    return Placement(machine, runs_elsewhere)


def _with_cards(machine: Machine, choice: CardChoice, spec: JobSpec, keeps_host: bool) -> Machine:
    """Put in the cards of `--gpu`. The rest of the hardware is unknown, unless a machine file gives it."""
    card, ranks = choice.card, spec.value("launch.nproc")
    count = choice.count_per_node or (ranks if isinstance(ranks, int) else spec.value("resources.gpus") or 1)
    gpu = Gpu(name=card.title, memory=card.memory, reserved=card.memory - card.usable, capability=card.capability)
    if not keeps_host:
        machine = replace(_without_hardware(machine), runtime=None)
    env = {name: value for name, value in (machine.env or {}).items() if name != "CUDA_VISIBLE_DEVICES"}
    return replace(machine, gpus=(gpu,) * min(count, MAX_GPUS), env=env, login_node=None)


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
        packages=machine.packages,
        extensions=machine.extensions,
        env=env,
    )


def _with_requests(machine: Machine, spec: JobSpec, allocated: bool) -> Machine:
    memory, shm, gpus, cpus = (spec.value(f"resources.{name}") for name in ("memory", "shm", "gpus", "cpus"))

    def applies(asked: float | None, present: float | None) -> bool:
        return asked is not None and (not allocated or present is None or asked < present)

    if memory and applies(memory, machine.memory.limit):
        # A container on this machine cannot have more RAM than there is, whatever it asks for.
        ram = machine.memory if allocated or spec.scheduler == "docker" else Memory(swap=0)
        headroom = min(memory, ram.limit_available or memory) if allocated else None
        machine = replace(machine, memory=replace(ram, limit=memory, limit_available=headroom, limit_source=REQUESTED))
    if applies(shm, machine.shm.size):
        machine = replace(machine, shm=Shm(shm, shm))
    if cpus and applies(cpus, machine.cpus):
        machine = replace(machine, cpus=cpus)
    if applies(gpus, None if machine.visible_gpus is None else len(machine.visible_gpus)):
        machine = _with_gpus(machine, min(gpus, MAX_GPUS), on_this_machine=spec.scheduler == "docker")
    return machine


def _with_gpus(machine: Machine, count: int, on_this_machine: bool) -> Machine:
    present = machine.visible_gpus or ()
    if not (on_this_machine and present):
        present += (replace(present[0], uuid=None) if present else Gpu(),) * (count - len(present))
    env = {name: value for name, value in (machine.env or {}).items() if name != "CUDA_VISIBLE_DEVICES"}
    return replace(machine, gpus=present[:count], env=env)
