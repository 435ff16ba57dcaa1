"""A machine in a few lines."""

from collections import Counter

from preflight.records.gpu import Gpu, Link
from preflight.records.machine import Machine
from preflight.records.units import UNLIMITED, plural, size_text


def inventory(machine: Machine) -> list[tuple[str, str]]:
    """Labels and values. What is unknown says so."""
    rows = {
        "host": _join(machine.hostname, machine.runtime != "host" and machine.runtime, _taken(machine)),
        "CPUs": machine.cpus and f"{machine.cpus:g}",
        "RAM": _memory(machine),
        "/dev/shm": machine.shm.size is not None and size_text(machine.shm.size),
        "GPUs": _gpus(machine),
        **({"GPU links": _links(machine.gpus)} if machine.gpus else {}),
        "driver": _driver(machine),
        "torch": _torch(machine),
        "Python": _join(machine.python.version, machine.python.path),
        "network": _network(machine),
    }
    return [(label, value or "unknown") for label, value in rows.items()]


def _join(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _taken(machine: Machine) -> str:
    return f"snapshot of {machine.taken_at}" if machine.taken_at else ""


def _memory(machine: Machine) -> str:
    memory = machine.memory
    limit = memory.limit is not None and memory.limit != UNLIMITED and f"limited to {size_text(memory.limit)}"
    return _join(
        memory.total is not None and size_text(memory.total),
        memory.available is not None and f"{size_text(memory.available)} available",
        limit and limit + (f" by {memory.limit_source}" if memory.limit_source else ""),
        memory.swap and f"{size_text(memory.swap)} of swap",
    )


def _card(gpu: Gpu) -> str:
    facts = _join(gpu.memory and size_text(gpu.memory), gpu.capability and f"sm_{gpu.capability.replace('.', '')}")
    return (gpu.name or "GPU") + (f" ({facts})" if facts else "")


def _gpus(machine: Machine) -> str:
    if machine.accelerator and not machine.gpus:
        return f"{machine.accelerator}, which preflight does not inspect"
    if not machine.gpus:
        return "" if machine.gpus is None else "none"
    cards = [f"{count} × {card}" for card, count in Counter(map(_card, machine.gpus)).items()]
    visible = len(machine.visible_gpus or ())
    return _join(*cards, visible != len(machine.gpus) and f"{visible} visible")


def _links(gpus: tuple[Gpu, ...]) -> str:
    kinds = Counter(_link(gpu.link or Link(), has_peers=len(gpus) > 1) for gpu in gpus)
    if len(kinds) == 1:
        return next(iter(kinds))
    return "; ".join(f"{count} with {kind or 'unknown links'}" for kind, count in kinds.items())


def _link(link: Link, has_peers: bool) -> str:
    pcie = link.pcie_generation and f"PCIe {link.pcie_generation}" + f" x{link.pcie_width}" * bool(link.pcie_width)
    isolated = has_peers and link.peer_access is False and "no peer-to-peer"
    return _join(link.nvlinks and plural(link.nvlinks, "NVLink"), pcie, isolated)


def _driver(machine: Machine) -> str:
    driver = machine.driver
    return _join(driver.version, driver.cuda and f"up to CUDA {driver.cuda}") or ("none" if machine.gpus == () else "")


def _torch(machine: Machine) -> str:
    torch = machine.torch
    if torch.installed is False:
        return "not installed"
    build = f"CUDA {torch.cuda}" if torch.cuda else torch.flavour and f"{torch.flavour.upper()} build"
    return _join(torch.version, build, torch.nccl and f"NCCL {torch.nccl}")


def _network(machine: Machine) -> str:
    interfaces = [name for name in machine.network.interfaces or () if name != "lo"]
    listed = " ".join(interfaces[:6]) + (f" and {len(interfaces) - 6} more" if len(interfaces) > 6 else "")
    infiniband = {True: "InfiniBand", False: "no InfiniBand", None: ""}[machine.network.infiniband]
    return _join(listed, infiniband)
