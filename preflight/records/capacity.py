"""How much of each memory there is for the job, and whether an estimate fits in it."""

from typing import NamedTuple

from preflight.records.estimate import Estimate
from preflight.records.gpu import Gpu, order_is_certain
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.result import Status
from preflight.records.units import UNLIMITED


class Capacity(NamedTuple):
    free: int  # now, under the tightest limit
    capacity: int  # if nothing else ran
    most: int  # what the job can hope for: beyond it, it dies for certain
    swap: int = 0  # the part of `most` that is swap
    limited: bool = False  # a cgroup or a scheduler is tighter than the RAM

    def status(self, estimate: Estimate) -> Status:
        if estimate.low > self.most:
            return "fail"
        return "warn" if estimate.high is None or estimate.high > self.free else "pass"


def _room(free: int, capacity: int, job: Job, machine: Machine, swap: int = 0, limited: bool = False) -> Capacity:
    free = capacity if job.inside_rank else min(free, capacity)  # the other ranks already hold their share
    return Capacity(free, capacity, (capacity if machine.is_snapshot else free) + swap, swap, limited)


def _least(*sizes: int | None) -> int | None:
    return min((size for size in sizes if size is not None), default=None)


def host_capacity(job: Job, machine: Machine) -> Capacity | None:
    memory = machine.memory
    limit = None if memory.limit == UNLIMITED else memory.limit
    ram = memory.available if memory.total is None else memory.total
    capacity = _least(ram, limit)
    if capacity is None:
        return None
    free_ram, headroom = _least(ram, memory.available), _least(limit, memory.limit_available)
    limited = headroom is not None and (free_ram is None or headroom < free_ram)
    return _room(_least(free_ram, headroom) or 0, capacity, job, machine, memory.swap or 0, limited)


def shm_capacity(job: Job, machine: Machine) -> Capacity | None:
    size, free = machine.shm.size, _least(machine.shm.size, machine.shm.free)
    return None if free is None else _room(free, free if size is None else size, job, machine)


def gpus_in_use(job: Job, machine: Machine) -> tuple[Gpu, ...]:
    return (machine.visible_gpus or ())[: job.launch.nproc]


def gpu_capacity(job: Job, machine: Machine) -> tuple[int, Capacity] | None:
    """The number and room of the tightest GPU that gets a rank."""
    rooms = _gpu_rooms(gpus_in_use(job, machine), job, machine)
    if not rooms:
        return None
    number, room = min(rooms, key=lambda entry: (entry[1].most, entry[1].free))
    if may_get_other_gpus(job, machine):
        largest = sorted((room.most for _, room in _gpu_rooms(machine.gpus or (), job, machine)), reverse=True)
        room = room._replace(most=min(largest[: len(rooms)], default=room.most))
    return number, room


def may_get_other_gpus(job: Job, machine: Machine) -> bool:
    """CUDA numbers unlike cards fastest first, and not as they are listed."""
    gpus = machine.gpus or ()
    return len(gpus_in_use(job, machine)) < len(gpus) and not order_is_certain(gpus, machine.env or {})


def _gpu_rooms(gpus: tuple[Gpu, ...], job: Job, machine: Machine) -> list[tuple[int, Capacity]]:
    rooms = []
    for number, gpu in enumerate(gpus):
        free = _least(gpu.memory, gpu.free)
        if free is not None and not gpu.unified:
            capacity = free if gpu.memory is None else max(gpu.memory - (gpu.reserved or 0), free if gpu.free else 0)
            rooms.append((number, _room(free, capacity, job, machine)))
    return rooms
