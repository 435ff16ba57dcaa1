"""Interfaces, InfiniBand and listening ports. Nothing is sent, bound or resolved."""

from contextlib import suppress

from preflight.machine.addresses import interface_addresses
from preflight.machine.system_files import names_in, read
from preflight.machine.target import Target
from preflight.records.host import Network

MAX_SOCKET_LINES = 100_000
LISTEN = "0A"
LINES_PAST_LISTENERS = 16  # the kernel lists listeners first, and is slow to list all that follows them


def probe_network(target: Target, hostname: str) -> Network:
    """Read the interfaces and InfiniBand devices that ranks could use."""
    addresses = None if target.sysroot else interface_addresses()
    devices = _infiniband_devices(target)
    return Network(
        interfaces=_listed_interfaces(target) if addresses is None else tuple(addresses),
        addresses=addresses,
        infiniband=None if devices is None else bool(devices),
        infiniband_devices=devices,
        busy_ports=_listening_ports(target),
        hostname_is_loopback=_is_loopback_in_hosts(target, hostname),
    )


def _listed_interfaces(target: Target) -> tuple[str, ...] | None:
    folder = target.path("/sys/class/net")
    names = names_in(folder)
    if names is None:
        return None
    return tuple(
        name for name in names if name != "bonding_masters" and "down" not in read(f"{folder}/{name}/operstate")
    )


def _infiniband_devices(target: Target) -> tuple[str, ...] | None:
    folder = target.path("/sys/class/infiniband")
    names = names_in(folder)
    if names is None:
        return None if names_in(target.path("/sys/class")) is None else ()

    def is_active(name: str) -> bool:
        states = [read(f"{folder}/{name}/ports/{port}/state") for port in names_in(f"{folder}/{name}/ports") or ()]
        return not any(states) or any("ACTIVE" in state for state in states)

    return tuple(filter(is_active, names))


def _listening_ports(target: Target) -> tuple[int, ...] | None:
    tables = [_listeners(target.path(f"/proc/net/{name}")) for name in ("tcp", "tcp6")]
    return None if tables == [None, None] else tuple(sorted({port for table in tables for port in table or ()}))


def _listeners(path: str) -> list[int] | None:
    from preflight.inputs.files import open_regular

    ports: list[int] = []
    others = 0
    try:
        with open_regular(path) as table:
            while others < LINES_PAST_LISTENERS and len(ports) < MAX_SOCKET_LINES and (line := table.readline(1024)):
                fields = line.decode(errors="replace").split()
                others += 1
                if fields[3:4] == [LISTEN]:
                    with suppress(ValueError):
                        ports.append(int(fields[1].rpartition(":")[2], 16) & 0xFFFF)
                        others = 0
    except OSError:
        return None
    return ports


def _is_loopback_in_hosts(target: Target, hostname: str) -> bool | None:
    for line in read(target.path("/etc/hosts")).splitlines():
        if hostname in line and hostname in (words := line.partition("#")[0].split())[1:]:
            return words[0].startswith("127.") or words[0] == "::1"
    return None
