"""AMD's GPUs, as the kernel's compute driver shows them under /sys."""

import os

from preflight.machine.system_files import names_in, read, read_number
from preflight.machine.target import Target
from preflight.records.gpu import Gpu

_NODES = "/sys/class/kfd/kfd/topology/nodes"
# These are parts of a processor. The little memory that they report is only set aside from the RAM that they use.
_INTEGRATED_TARGETS = (90002, 90009, 90012, 100303, 100305, 100306, 110003, 110500, 110501, 110502, 110503)


def probe_amd(target: Target) -> tuple[Gpu, ...]:
    """List the GPUs that ROCm can open, in its order. A container sees the others under /sys, but not under /dev."""
    nodes = sorted(filter(str.isdecimal, names_in(target.path(_NODES)) or ()), key=int)
    gpus = []
    for node in nodes:
        properties = _properties(read(target.path(f"{_NODES}/{node}/properties")))
        device = f"renderD{properties.get('drm_render_minor')}"
        if properties.get("simd_count") and os.path.exists(target.path(f"/dev/dri/{device}")):
            gpus.append(_gpu(target.path(f"/sys/class/drm/{device}/device"), properties))
    return tuple(gpus)


def _properties(text: str) -> dict[str, int]:
    pairs = (line.partition(" ") for line in text.splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdecimal()}


def _gpu(folder: str, properties: dict[str, int]) -> Gpu:
    name = read(f"{folder}/product_name").strip() or "AMD GPU"
    if properties.get("cpu_cores_count") or properties.get("gfx_target_version") in _INTEGRATED_TARGETS:
        return Gpu(name=name, vendor="amd", unified=True)
    total, used = read_number(f"{folder}/mem_info_vram_total") or None, read_number(f"{folder}/mem_info_vram_used")
    free = None if total is None or used is None else max(total - used, 0)
    return Gpu(name=name, vendor="amd", memory=total, free=free)
