"""The machine as the job will find it: with its variables, and with what it asks of its scheduler."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from preflight.inputs import scalars
from preflight.records.cards import Card, CardChoice, cards_meant
from preflight.records.errors import InputError
from preflight.records.gpu import MAX_GPUS, Gpu, visible
from preflight.records.host import Memory, Network, Shm
from preflight.records.machine import Machine
from preflight.records.request import Request
from preflight.records.software import Python, Torch
from preflight.records.spec import JobSpec
from preflight.records.units import UNLIMITED, MiB

LEAST_RAM = 64 * MiB  # less is a number without its unit

_CONTAINERS = ("kubernetes", "docker")
REQUESTED = "resources.memory"  # the `limit_source` of a limit that the job itself asks for


class Placement(NamedTuple):
    """The job's machine. If the job runs elsewhere, the hardware that was read has been set aside."""

    machine: Machine
    runs_elsewhere: bool


def parse_ram(written: str | int) -> int:
    """Read the value of `--ram`. Raises InputError."""
    with suppress(ValueError):
        if (size := scalars.size(written)) >= LEAST_RAM:
            return size
    raise InputError(f"--ram {written}: write a node's RAM with its unit, as in --ram 256G")


def place(machine: Machine, spec: JobSpec, request: Request) -> Placement:
    """Work out the machine that the job will get from the one that was read."""
    if not request.is_local and not request.machine:  # of the node that is meant, only the options tell
        machine = replace(_without_hardware(machine), runtime=None, login_node=None)
    if request.gpu:
        machine = _with_chosen_cards(machine, request.gpu, spec)
    allocated = _is_its_allocation(machine, spec)
    runs_elsewhere = _runs_elsewhere(machine, spec, request, allocated)
    if runs_elsewhere:
        machine = _without_hardware(machine)
    if not request.machine and spec.scheduler in _CONTAINERS:
        machine = _in_container(machine, keeps_python=bool(request.python))
    if spec.scheduler:
        machine = replace(machine, runtime=spec.scheduler)
    machine = _with_requests(machine, spec, allocated)
    if request.ram:
        memory = replace(
            machine.memory, total=request.ram, available=None, swap=machine.memory.swap or 0, processes=None
        )
        machine = replace(machine, memory=memory)
    return Placement(_with_variables(machine, spec), runs_elsewhere)


def _with_chosen_cards(machine: Machine, choice: CardChoice, spec: JobSpec) -> Machine:
    """Put in the cards of `--gpu`."""
    ranks = spec.value("launch.nproc")
    count = choice.count_per_node or (ranks if isinstance(ranks, int) else spec.value("resources.gpus") or 1)
    gpus = (_gpu_of([choice.card]),) * min(count, MAX_GPUS)
    return replace(machine, gpus=gpus, accelerator=None, env=_with_all_gpus_shown(machine), login_node=None)


def _gpu_of(cards: Sequence[Card]) -> Gpu:
    """Describe a GPU that is one of these cards, which are given smallest first."""
    if not cards:
        return Gpu()
    card = cards[-1]
    return Gpu(
        name=card.title if len(cards) == 1 else cards[0].name.partition("-")[0],
        memory=card.memory,
        reserved=card.memory - card.usable,
        capability=card.capability,
        from_table=True,
        least_memory=cards[0].usable if len(cards) > 1 else None,
    )


def _with_all_gpus_shown(machine: Machine) -> dict[str, str]:
    return {name: value for name, value in (machine.env or {}).items() if not name.endswith("_VISIBLE_DEVICES")}


def _is_its_allocation(machine: Machine, spec: JobSpec) -> bool:
    """Say whether we are inside the allocation that the job runs in. Only an sbatch script can be checking itself."""
    if machine.login_node or spec.is_submitted or spec.scheduler in _CONTAINERS:
        return False
    if spec.scheduler and machine.is_snapshot:
        return False
    is_limited = machine.memory.limit not in (None, UNLIMITED)
    return "SLURM_JOB_ID" in (machine.env or {}) or (machine.runtime in ("slurm", "kubernetes") and is_limited)


def _runs_elsewhere(machine: Machine, spec: JobSpec, request: Request, allocated: bool) -> bool:
    if not spec.sources or allocated:
        return False
    if machine.login_node or (request.is_local and spec.scheduler in ("slurm", "kubernetes")):
        return True
    return bool(spec.scheduler and spec.value("resources.gpus") and machine.gpus == ())


def _without_hardware(machine: Machine) -> Machine:
    """Only the software is shared with the node that will run the job."""
    return Machine(
        hostname=machine.hostname,
        taken_at=machine.taken_at,
        platform="linux",
        runtime="slurm" if machine.login_node else machine.runtime,
        login_node=machine.login_node,
        python=machine.python,
        torch=machine.torch,
        packages=machine.packages,
        imports=machine.imports,
        extensions=machine.extensions,
        env=_with_all_gpus_shown(machine),
    )


def _in_container(machine: Machine, keeps_python: bool) -> Machine:
    """A container has its own variables, disks, network and, unless `--python` says otherwise, packages."""
    machine = replace(machine, env={}, disks=None, hub=None, network=Network())
    if keeps_python:
        return machine
    return replace(machine, python=Python(), torch=Torch(), packages=None, imports=None, extensions=None, jit=None)


def _with_variables(machine: Machine, spec: JobSpec) -> Machine:
    added, removed = spec.value("launch.env") or {}, spec.value("launch.unset") or ()
    if not added and not removed:
        return machine
    kept = {name: value for name, value in (machine.env or {}).items() if name not in removed}
    return replace(machine, env={**kept, **added})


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
        return _with_gpus(machine, min(gpus, MAX_GPUS), spec)
    return machine


def _with_gpus(machine: Machine, count: int, spec: JobSpec) -> Machine:
    """Docker hands out this machine's GPUs. A scheduler finds as many as are asked for, like these or as named."""
    present = machine.visible_gpus or ()
    if ids := spec.value("resources.gpu_ids"):
        present = visible(machine.gpus or (), {"CUDA_VISIBLE_DEVICES": ",".join(ids)}) or present
    if not present:
        present = (_gpu_of(cards_meant(spec.value("resources.gpu") or "")),) * count
    elif spec.scheduler != "docker":
        present += (replace(present[0], uuid=None),) * (count - len(present))
    return replace(machine, gpus=present[:count], env=_with_all_gpus_shown(machine))
