"""Machines made of folders, for `--sysroot`."""

from preflight.machine.probe import probe_host
from preflight.machine.target import Target
from preflight.records.spec import JobSpec
from preflight.records.units import GiB, KiB

V2_MOUNT = "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
WSL_KERNEL = "5.15.167.4-microsoft-standard-WSL2\n"


def meminfo(total=64 * GiB, available=60 * GiB, swap=0):
    sizes = {"MemTotal": total, "MemFree": GiB, "MemAvailable": available, "SwapTotal": swap, "SwapFree": swap}
    return "".join(f"{name}: {int(size) // KiB:>12} kB\n" for name, size in sizes.items())


def stat(**numbers):
    return "".join(f"{name} {number}\n" for name, number in numbers.items())


def plant(root, files):
    """`files` maps a path to its text, bytes or number; a dict is a folder of them."""
    for name, content in files.items():
        path = root / name
        (path if isinstance(content, dict) else path.parent).mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            plant(path, content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else str(content).encode())
    return root


def probed(root, files, env=None, spec=None):
    plant(root, {"proc/meminfo": meminfo(), **files})
    machine = probe_host(Target(spec or JobSpec(), {"HOME": str(root / "home"), **(env or {})}, sysroot=str(root)))
    assert not machine.unread
    return machine
