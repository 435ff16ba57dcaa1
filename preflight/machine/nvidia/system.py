"""What the kernel shows of GPUs without NVIDIA's libraries: cards on the bus, Jetson boards and other makers."""

import os
import sys
from typing import NamedTuple

from preflight.machine.system_files import names_in, read
from preflight.machine.target import Target

NVIDIA, AMD, INTEL, HABANA = "0x10de", "0x1002", "0x8086", "0x1da3"  # PCI vendor ids
_GPU_CLASSES = ("0x03", "0x12")  # display controllers, processing accelerators
_INTEL_INTEGRATED = "0000:00:02.0"


class Cards(NamedTuple):
    """The GPUs that are plugged in, whether or not a driver runs them."""

    nvidia: int
    other_maker: str | None


def first_line(path: str) -> str:
    """Empty when it cannot be read."""
    return read(path).partition("\n")[0].strip("\0 ")


def find_cards(target: Target) -> Cards:
    """Find the GPUs without asking a driver."""
    if sys.platform == "darwin":
        return Cards(0, "apple")
    vendors = _gpu_vendors(target)
    if NVIDIA in vendors:
        return Cards(vendors.count(NVIDIA), None)
    if AMD in vendors or any(os.path.exists(target.path(path)) for path in ("/sys/class/kfd", "/sys/module/amdgpu")):
        return Cards(0, "amd")
    return Cards(0, "intel" if INTEL in vendors or HABANA in vendors else None)


def _gpu_vendors(target: Target) -> list[str]:
    bus = target.path("/sys/bus/pci/devices")
    devices = [os.path.join(bus, address) for address in names_in(bus) or () if address != _INTEL_INTEGRATED]
    return [first_line(f"{one}/vendor") for one in devices if first_line(f"{one}/class").startswith(_GPU_CLASSES)]


def jetson_model(target: Target) -> str | None:
    """Before JetPack 6 these boards have CUDA and no NVML."""
    if not os.path.exists(target.path("/etc/nv_tegra_release")):
        return None
    return first_line(target.path("/proc/device-tree/model")) or "NVIDIA Jetson"
