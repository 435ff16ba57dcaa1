"""What is compared between machines, in the order that it is shown.

What is not listed always varies, and is never compared: free memory and disk, processes, ports, addresses, the host's
name, UUIDs, the time, and the variables that name a job or a node.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from preflight.records.gpu import Gpu
from preflight.records.machine import Machine
from preflight.records.units import UNLIMITED
from preflight.records.versions import release

Value = str | int | None  # a number is a size in bytes, and None is unknown

_VARYING = r"SLURM_.*|MASTER_.*|.*_VISIBLE_DEVICES|NCCL_(HOSTID|COMM_ID|RAS_ADDR)|.*_(DEBUG|DUMP|DUMP_TEMP)_FILE"
_STEERING = r"(TORCH_)?(NCCL|RCCL|GLOO|FI|UCX)_.*"  # ranks that disagree on these can hang
_LOGGING = r".*_DEBUG(_.*)?"
_PASSING_INTERFACES = ("veth", "cali", "lxc", "br-", "tap", "vnet", "azv")  # made and named anew for each container
PLENTY_OF_FILES = 65_536  # how far a limit lies above this changes nothing


class Trait(NamedTuple):
    """One fact that is compared, and how to read it."""

    key: str
    label: str
    read: Callable[[Machine], Value]
    matters: bool = True


def traits_of(machines: Sequence[Machine]) -> list[Trait]:
    """Return the fixed traits, and one for each variable and extension that any of the machines has."""
    variables = {name for machine in machines for name in machine.env or ()}
    extensions = {one.name for machine in machines for one in machine.extensions or () if one.name and not one.jit}
    return [
        *_FIXED,
        *(_variable(name) for name in sorted(variables) if not re.fullmatch(_VARYING, name)),
        *(_extension(name, machines) for name in sorted(extensions)),
    ]


def _words(value: Any) -> str | None:
    if isinstance(value, tuple):
        return " ".join(sorted(value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return "unlimited" if value == UNLIMITED else f"{value:,.10g}"
    return None if value is None else str(value)


def _field(key: str, label: str, matters: bool = True) -> Trait:
    return Trait(key, label, lambda machine: _words(attrgetter(key)(machine)), matters)


def _size(key: str, label: str) -> Trait:
    return Trait(key, label, attrgetter(key))


def _mix(values: Iterable[str | None]) -> str | None:
    """The value that all GPUs share, or how many have each."""
    counts = Counter(value for value in values if value is not None)
    if len(counts) < 2:
        return next(iter(counts), None)
    return ", ".join(f"{count} × {value}" for value, count in sorted(counts.items()))


def _of_gpus(key: str, label: str, read: Callable[[Gpu], Any], matters: bool = True) -> Trait:
    return Trait(f"gpus.{key}", label, lambda machine: _mix(_words(read(gpu)) for gpu in machine.gpus or ()), matters)


def _count(gpus: tuple[Gpu, ...] | None) -> str | None:
    return None if gpus is None else str(sum(not (gpu.health and gpu.health.lost) for gpu in gpus))


def _hidden(machine: Machine) -> str | None:
    if machine.gpus is None or machine.visible_gpus is None or machine.env is None:
        return None
    return str(len(machine.gpus) - len(machine.visible_gpus))


def _smallest_gpu(machine: Machine) -> int | None:
    return min((gpu.memory for gpu in machine.gpus or () if gpu.memory), default=None)


def _driver(machine: Machine) -> str | None:
    problem = machine.driver.problem
    return problem if problem and problem != "unreadable" else machine.driver.version


def _torch(machine: Machine) -> str | None:
    """`+cu128` is compared as the build."""
    version = machine.torch.version
    return "not installed" if machine.torch.installed is False else version and version.partition("+")[0]


def _torch_build(machine: Machine) -> str | None:
    torch = machine.torch
    return f"CUDA {torch.cuda}" if torch.cuda else None if torch.flavour == "cuda" else torch.flavour


def _python(machine: Machine) -> str | None:
    return ".".join(map(str, release(machine.python.version)[:2])) or None


def _memory_limit(machine: Machine) -> int | None:
    """A probe that finds no limit writes none, while a person who writes none may not know."""
    memory = machine.memory
    if memory.limit is None:
        return UNLIMITED if machine.platform and memory.total else None
    return UNLIMITED if memory.total and memory.limit >= memory.total else memory.limit


def _open_files(machine: Machine) -> str | None:
    limit = machine.limits.open_files
    return f"{PLENTY_OF_FILES:,} or more" if limit and limit >= PLENTY_OF_FILES else _words(limit)


def _processes(machine: Machine) -> str | None:
    """The default follows the RAM to the page, and a cgroup's room changes by the second."""
    limit = machine.limits.processes
    return None if limit is None else "unlimited" if limit == UNLIMITED else f"about {float(f'{limit:.1g}'):,.0f}"


def _interfaces(machine: Machine) -> str | None:
    names = machine.network.interfaces
    return None if names is None else _words(tuple(name for name in names if not name.startswith(_PASSING_INTERFACES)))


def _infiniband_ports(machine: Machine) -> str | None:
    devices = machine.network.infiniband_devices
    return str(len(devices)) if devices else None


def _variable(name: str) -> Trait:
    def read(machine: Machine) -> Value:
        return None if machine.env is None else machine.env.get(name, "unset") or "empty"

    return Trait(f"env.{name}", name, read, bool(re.fullmatch(_STEERING, name)) and not re.fullmatch(_LOGGING, name))


def _extension(name: str, machines: Sequence[Machine]) -> Trait:
    has_versions = all(one.version for machine in machines for one in machine.extensions or () if one.name == name)

    def read(machine: Machine) -> Value:
        if machine.extensions is None:
            return None
        found = next((one for one in machine.extensions if one.name == name), None)
        if found is None:
            return "not installed"
        state = "broken" if found.missing_symbols else _words(found.archs)
        return ": ".join(filter(None, [found.version if has_versions else None, state])) or None

    return Trait(f"extensions.{name}", name, read)


_FIXED = (
    Trait("driver.version", "driver", _driver),
    _field("driver.cuda", "driver's CUDA"),
    Trait("torch.version", "torch", _torch),
    Trait("torch.cuda", "torch build", _torch_build),
    _field("torch.nccl", "NCCL"),
    Trait("gpus.count", "GPU count", lambda machine: _count(machine.gpus)),
    _of_gpus("name", "GPU model", lambda gpu: gpu.name),
    Trait("gpus.memory", "GPU memory", _smallest_gpu),
    _of_gpus("capability", "GPU capability", lambda gpu: gpu.capability),
    _of_gpus("mig", "MIG", lambda gpu: gpu.mig is not None),
    Trait("gpus.hidden", "count of hidden GPUs", _hidden),
    _of_gpus("link.nvlinks", "NVLinks per GPU", lambda gpu: gpu.link and gpu.link.nvlinks),
    Trait(
        "accelerator", "other GPUs", lambda machine: machine.accelerator or (None if machine.gpus is None else "none")
    ),
    _size("memory.total", "RAM"),
    Trait("memory.limit", "memory limit", _memory_limit),
    _size("shm.size", "/dev/shm"),
    _field("cpus", "CPU count"),
    Trait("limits.open_files", "open-files limit", _open_files),
    _size("limits.locked_memory", "locked-memory limit"),
    _size("limits.address_space", "address-space limit"),
    _field("network.infiniband", "InfiniBand"),
    Trait("network.infiniband_devices", "InfiniBand ports up", _infiniband_ports),
    Trait("python.version", "Python", _python),
    _field("platform", "platform"),
    _field("torch.archs", "torch's GPU code", matters=False),
    _field("driver.libraries", "driver libraries", matters=False),
    _of_gpus("compute_mode", "compute mode", lambda gpu: gpu.compute_mode, matters=False),
    _of_gpus("link.pcie_generation", "PCIe generation", lambda gpu: gpu.link and gpu.link.pcie_generation, False),
    Trait("jit.nvcc", "nvcc", lambda machine: machine.jit.nvcc if machine.jit else None, matters=False),
    Trait("limits.processes", "process limit", _processes, matters=False),
    Trait("network.interfaces", "interfaces", _interfaces, matters=False),
    _field("python.path", "Python's path", matters=False),
    _field("runtime", "runtime", matters=False),
)
