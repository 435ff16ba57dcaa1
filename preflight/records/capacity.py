"""How much of each memory there is for the job, and whether an estimate fits in it."""

from typing import Literal, NamedTuple

from preflight.records.estimate import Estimate
from preflight.records.gpu import Gpu
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.result import Status
from preflight.records.units import UNLIMITED, GiB

MemoryKind = Literal["host", "shm", "gpu"]
MEMORY_KINDS: tuple[MemoryKind, ...] = ("host", "shm", "gpu")

LARGEST_PC = 512 * GiB  # stands for Windows' RAM where that is unknown


class Capacity(NamedTuple):
    """What one memory offers the job, in bytes."""

    free: int  # now, under the tightest limit
    idle: int  # if nothing else ran
    most: int  # what the job can hope for: beyond it, it dies for certain
    overflow: int = 0  # the part of `most` that is slow: swap, or the RAM into which Windows spills a GPU
    limited: bool = False  # a cgroup or a scheduler is tighter than the RAM
    gpu_number: int = 0  # which of the job's GPUs this is

    def status(self, estimate: Estimate) -> Status:
        """Fail if even `low` cannot fit, pass if `high` does, and warn in between."""
        if estimate.low > self.most:
            return "fail"
        if estimate.high is None or estimate.high > self.free:
            return "warn"
        return "pass"


def capacity_of(kind: MemoryKind, job: Job, machine: Machine) -> Capacity | None:
    """Return the capacity of a memory, or None if it is unknown. Of several GPUs, the tightest counts."""
    if kind == "host":
        return host_capacity(job, machine)
    if kind == "shm":
        return shm_capacity(job, machine)
    return _tightest_gpu(job, machine) if job.uses_cuda else None


def _capacity(free: int, idle: int, job: Job, machine: Machine, overflow: int = 0) -> Capacity:
    free = idle if job.inside_rank else min(free, idle)  # the other ranks already hold their share
    reachable = idle if machine.is_snapshot else free  # what was in use at another time proves nothing
    return Capacity(free, idle, reachable + overflow, overflow)


def _least(*sizes: int | None) -> int | None:
    return min((size for size in sizes if size is not None), default=None)


def host_capacity(job: Job, machine: Machine) -> Capacity | None:
    """Return the RAM of a node, under the tightest of its limits."""
    memory = machine.memory
    limit = None if memory.limit == UNLIMITED else memory.limit
    ram = memory.available if memory.total is None else memory.total
    idle = _least(ram, limit)
    if idle is None:
        return None
    free_ram, headroom = _least(ram, memory.available), _least(limit, memory.limit_available)
    limited = headroom is not None and (free_ram is None or headroom < free_ram)
    return _capacity(_least(free_ram, headroom) or 0, idle, job, machine, memory.swap or 0)._replace(limited=limited)


def shm_capacity(job: Job, machine: Machine) -> Capacity | None:
    """Return the room in /dev/shm."""
    size, free = machine.shm.size, _least(machine.shm.size, machine.shm.free)
    if free is None:
        return None
    return _capacity(free, free if size is None else size, job, machine)


def gpus_in_use(job: Job, machine: Machine) -> tuple[Gpu, ...]:
    """Return the GPUs that get a rank."""
    return (machine.visible_gpus or ())[: job.launch.nproc]


def _tightest_gpu(job: Job, machine: Machine) -> Capacity | None:
    in_use = _gpu_capacities(gpus_in_use(job, machine), job, machine)
    if not in_use:
        return None
    tightest = min(in_use, key=lambda one: (one.most, one.free))
    if not _may_get_other_gpus(job, machine):
        return tightest
    largest = sorted((one.most for one in _gpu_capacities(machine.gpus or (), job, machine)), reverse=True)
    return tightest._replace(most=min(largest[: len(in_use)], default=tightest.most))


def _may_get_other_gpus(job: Job, machine: Machine) -> bool:
    """CUDA numbers unlike cards fastest first, and the job may choose its GPUs by a value that we do not know."""
    if len(gpus_in_use(job, machine)) == len(machine.gpus or ()):
        return False
    chooses = any(job.origin(key) == "guessed" for key in ("launch.env", "launch.unset"))
    return chooses or not machine.gpu_order_is_certain


def _gpu_capacities(gpus: tuple[Gpu, ...], job: Job, machine: Machine) -> list[Capacity]:
    capacities = []
    for number, gpu in enumerate(gpus):
        free = _least(gpu.memory, gpu.free)
        if free is None or gpu.unified:
            continue
        idle = free
        if gpu.memory is not None:
            idle = max(gpu.memory - (gpu.reserved or 0), free if gpu.free else 0)
        capacity = _capacity(free, idle, job, machine, _spill(machine))
        capacities.append(capacity._replace(gpu_number=number, free=min(capacity.free, gpu.least_memory or UNLIMITED)))
    return capacities


def _spill(machine: Machine) -> int:
    """Windows' driver, under WSL too, moves what does not fit into up to half of Windows' RAM."""
    if machine.platform == "win32":
        return (machine.memory.total or LARGEST_PC) // 2
    if machine.wsl or machine.runtime == "wsl":
        return ((machine.wsl and machine.wsl.host_memory) or LARGEST_PC) // 2
    return 0
