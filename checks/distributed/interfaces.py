"""Which network interfaces a setting picks."""

from collections.abc import Iterable

from preflight import Network

MOST_SHOWN = 8

_VIRTUAL = ("lo", "docker", "virbr", "veth", "br-", "cni", "cali", "flannel", "tun", "tailscale", "wg")


def picked_by_nccl(setting: str, names: Iterable[str]) -> list[str]:
    """Return the names that a list picks. `^` excludes and `=` wants whole names; otherwise entries are prefixes."""
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    exact, setting = setting.startswith("="), setting.removeprefix("=")
    entries = tuple(filter(None, (entry.partition(":")[0] for entry in setting.split(","))))
    return [
        name for name in names if (not entries or (name in entries if exact else name.startswith(entries))) != excludes
    ]


def is_virtual(name: str) -> bool:
    """Say whether an interface does not lead to other nodes, or is not meant to carry their traffic."""
    return name.startswith(_VIRTUAL)


def best_interface(network: Network) -> str | None:
    """Return the interface that is likeliest to reach other nodes fast."""
    return min(network.interfaces or (), key=lambda name: (is_virtual(name), not name.startswith("ib")), default=None)


def interfaces_text(network: Network) -> str:
    """List the interfaces that are up, the real ones first."""
    names = sorted(network.interfaces or (), key=is_virtual)
    if len(names) > MOST_SHOWN:
        names = [*names[:MOST_SHOWN], "…"]
    return f"up, with an address: {', '.join(names) or 'none'}"
