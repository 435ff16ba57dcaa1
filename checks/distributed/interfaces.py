"""Which network interfaces a setting picks."""

from collections.abc import Iterable

from preflight.records.host import Network

_VIRTUAL = ("lo", "docker", "virbr", "veth", "br-", "cni", "cali", "flannel", "tun", "tailscale", "wg")


def picked_by_nccl(setting: str, names: Iterable[str]) -> list[str]:
    """`^` excludes and `=` wants whole names, each for the whole list; otherwise entries are prefixes."""
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    exact, setting = setting.startswith("="), setting.removeprefix("=")
    entries = tuple(filter(None, (entry.partition(":")[0] for entry in setting.split(","))))
    return [
        name for name in names if (not entries or (name in entries if exact else name.startswith(entries))) != excludes
    ]


def is_virtual(name: str) -> bool:
    """It does not lead to other nodes, or is not meant to carry their traffic."""
    return name.startswith(_VIRTUAL)


def best_interface(network: Network) -> str | None:
    return min(network.interfaces or (), key=lambda name: (is_virtual(name), not name.startswith("ib")), default=None)


def interfaces_text(network: Network) -> str:
    names = sorted(network.interfaces or (), key=is_virtual)
    return f"up, with an address: {', '.join(names[:8]) or 'none'}{', …' * (len(names) > 8)}"
