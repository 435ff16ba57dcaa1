"""Which GPUs compiled code runs on. From NVIDIA's compatibility guides, and torch's own table for Jetson."""

import re
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from preflight import Driver, release

_JETSON = (53, 62, 72, 87)
_JETSON_UNIFIED = (13, 2)  # from this CUDA on, ordinary code runs on them too
_RENAMED = {101: 110}
_SAME_PTX_AS: dict[tuple[int, ...], tuple[int, ...]] = {(12, 6): (12, 5)}
# The first CUDA version that each driver branch supports.
_BRANCHES = {
    615: "13.4", 610: "13.3", 595: "13.2", 590: "13.1", 580: "13.0", 575: "12.9", 570: "12.8", 560: "12.6",
    555: "12.5", 550: "12.4", 545: "12.3", 535: "12.2", 530: "12.1", 525: "12.0", 520: "11.8", 515: "11.7",
    510: "11.6", 495: "11.5", 470: "11.4", 465: "11.3", 460: "11.2", 455: "11.1", 450: "11.0", 440: "10.2",
}  # fmt: skip


class Support(IntEnum):
    """How well some code runs on a GPU."""

    NONE = 0
    PTX_TOO_NEW = 1  # there is only PTX, and the driver is too old to compile it
    PTX = 2  # the driver compiles it at the first start
    NATIVE = 3
    UNKNOWN = 4  # last, so that it is never taken for a fault


class Arch(NamedTuple):
    """One target of a compiler: machine code or PTX for a compute capability."""

    is_ptx: bool
    number: int  # 86 for 8.6
    suffix: str  # `a`: this capability alone. `f`: this family alone


def targets_of(archs: Iterable[str]) -> list[Arch] | None:
    """Parse `sm_86` and `compute_90`, or `8.6` and `9.0+PTX`. None when one is spelt in any other way."""
    targets = []
    for arch in archs:
        match = re.fullmatch(r"(sm_|compute_)?(\d{1,2})\.?(\d)([af]?)(\+ptx)?", arch.strip().lower())
        if not match:
            return None
        target = Arch(match[1] == "compute_", int(match[2] + match[3]), match[4])
        targets.append(target)
        if match[5]:
            targets.append(target._replace(is_ptx=True))
    return targets


def number_of(capability: str) -> int:
    """Return 86 for `8.6`."""
    return int(capability.replace(".", ""))


def driver_cuda(driver: Driver) -> str | None:
    """Return the newest CUDA that the driver supports. A machine file may state only the driver's own version."""
    if driver.cuda or not release(driver.version):
        return driver.cuda
    return next((cuda for branch, cuda in _BRANCHES.items() if release(driver.version)[0] >= branch), None)


def first_branch(cuda: str | None) -> str:
    """Name the drivers that support this CUDA version in full: `570 or later`."""
    branches = [branch for branch, version in _BRANCHES.items() if release(version) >= release(cuda)[:2]]
    return f"{min(branches)} or later" if branches else f"one for CUDA {cuda}"


def support(targets: Iterable[Arch], capability: str | None, built_with: str | None, driver: Driver) -> Support:
    """Say how code runs on a GPU. `built_with` is the CUDA version that the code's PTX comes from."""
    if not capability:
        return Support.UNKNOWN
    toolkit, present = release(built_with)[:2], release(driver_cuda(driver))[:2]
    usable = [target for target in targets if _runs(target, number_of(capability), toolkit)]
    if not usable:
        return Support.NONE
    if not all(target.is_ptx for target in usable):
        return Support.NATIVE
    too_new = present and present < _SAME_PTX_AS.get(toolkit, toolkit)
    return Support.PTX_TOO_NEW if too_new else Support.PTX


def _runs(target: Arch, device: int, toolkit: tuple[int, ...]) -> bool:
    code, device = _RENAMED.get(target.number, target.number), _RENAMED.get(device, device)
    if code == device:
        return True
    if code > device or target.suffix == "a":
        return False
    if target.is_ptx and not target.suffix:
        return True
    if code in _JETSON or (device in _JETSON and toolkit < _JETSON_UNIFIED):
        return False
    return code // 10 == device // 10


def shown(targets: Iterable[Arch]) -> str:
    """Spell targets as TORCH_CUDA_ARCH_LIST does: `7.5 8.0 9.0+PTX`."""
    has_ptx: dict[str, bool] = {}
    for target in sorted(targets, key=lambda target: target.number):
        name = f"{target.number // 10}.{target.number % 10}{target.suffix}"
        has_ptx[name] = has_ptx.get(name, False) or target.is_ptx
    return " ".join(f"{name}+PTX" if ptx else name for name, ptx in has_ptx.items())
