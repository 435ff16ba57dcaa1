"""The GPUs and driver of a machine, and which of the GPUs a job sees."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from preflight.records.fieldtypes import Capability, Size, Version
from preflight.records.host import Process
from preflight.records.record import record

LIBCUDA = "libcuda.so.1"
MAX_GPUS = 1024  # on one node

# The driver's libraries that are always looked for, each with the NVIDIA_DRIVER_CAPABILITIES word that mounts it.
DRIVER_LIBRARIES = {
    LIBCUDA: "compute",
    "libnvidia-ptxjitcompiler.so.1": "compute",
    "libnvidia-ml.so.1": "utility",
    "libnvoptix.so.1": "graphics",
    "libEGL_nvidia.so.0": "graphics",
    "libGLX_nvidia.so.0": "graphics",
    "libnvcuvid.so.1": "video",
    "libnvidia-encode.so.1": "video",
    "libnvidia-opticalflow.so.1": "video",
}

_UNIFIED_NAMES = frozenset(("gb10", "jetson", "orin", "tegra", "thor", "xavier", "mi300a"))
_AMD_NAMES = frozenset(("amd", "instinct", "radeon"))
_UNIFIED_CAPABILITIES = ("5.3", "6.2", "7.2", "8.7", "10.1", "11.0", "12.1")


class MigInstance(NamedTuple):
    """One slice of a GPU under MIG."""

    name: str | None = None
    memory: Size | None = None
    free: Size | None = None
    uuid: str | None = None


class Link(NamedTuple):
    """How a GPU is connected."""

    pcie_generation: int | None = None  # the highest that card and slot share; an idle GPU drops below it
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    nvlinks: int | None = None  # active ones
    peer_access: bool | None = None  # it can read the next GPU's memory


class Health(NamedTuple):
    """What the driver reports of a GPU's faults."""

    lost: bool | None = None  # the driver lists it and cannot reach it
    ecc_errors: int | None = None  # uncorrected, since the driver was loaded
    remap_failed: bool | None = None
    reset_pending: bool | None = None  # a row remap or a page retirement waits for a reset
    throttled: tuple[str, ...] | None = None  # the hardware's reasons; idling and the power cap are none
    fabric: str | None = None  # ready, starting, not started or failed


@record
class Gpu:
    """One card, or the MIG instance that stands for it."""

    name: str | None = None
    memory: Size | None = None
    free: Size | None = None
    reserved: Size | None = None  # kept by the driver, so never free
    capability: Capability | None = None
    uuid: str | None = None
    unified: bool | None = None  # shares the host's RAM; follows from the name or capability of such a GPU
    processes: tuple[Process, ...] | None = None
    compute_mode: str | None = None  # default, exclusive or prohibited
    mig: tuple[MigInstance, ...] | None = None  # None: MIG is off
    link: Link | None = None
    health: Health | None = None
    vendor: str | None = None  # nvidia or amd; follows from the name
    from_table: bool | None = None  # `--gpu` or the job named it, and our table of cards gave the facts
    least_memory: Size | None = None  # where that name fits several sizes of card: what CUDA sees of the smallest

    def __post_init__(self) -> None:
        words = (self.name or "").lower().replace("-", " ").split()
        if self.unified is None and (self.capability in _UNIFIED_CAPABILITIES or _UNIFIED_NAMES.intersection(words)):
            object.__setattr__(self, "unified", True)
        if self.vendor is None and _AMD_NAMES.intersection(words):
            object.__setattr__(self, "vendor", "amd")


@record
class Driver:
    """NVIDIA's driver, or why it does not answer."""

    version: Version | None = None
    cuda: Version | None = None
    libraries: tuple[str, ...] | None = None
    compat: bool | None = None  # a forward-compatibility `libcuda` is on the library path
    problem: str | None = None  # missing, unloaded, mismatch, lost, blocked, hung or unreadable
    problem_detail: str | None = None
    is_slow: bool | None = None  # it took seconds to answer, as it does without persistence mode
    cards: int | None = None  # NVIDIA GPUs on the PCI bus, counted when the driver shows none

    @staticmethod
    def capability_for(library: str) -> str | None:
        """Return the word of NVIDIA_DRIVER_CAPABILITIES that mounts a library, or None if it is not the driver's."""
        return DRIVER_LIBRARIES.get(library)


def visible(gpus: tuple[Gpu, ...], env: Mapping[str, str]) -> tuple[Gpu, ...]:
    """The devices that one process can use, in its own numbering."""
    return tuple(device for _, device in numbered_visible(gpus, env))


def numbered_visible(gpus: tuple[Gpu, ...], env: Mapping[str, str]) -> list[tuple[int, Gpu]]:
    """The same, each with the number that `nvidia-smi` gives its card."""
    if gpus and gpus[0].vendor == "amd":
        return _visible_to_rocm(gpus, env)
    wanted = env.get("CUDA_VISIBLE_DEVICES")
    entries = [entry.strip() for entry in (wanted or "").split(",")]
    if entries[0].startswith("MIG-"):
        return _named_instance(gpus, entries[0])
    if wanted is None:
        numbers = list(range(len(gpus)))
    else:
        numbers = _by_uuid(gpus, entries) if entries[0].startswith("GPU-") else _by_index(entries, len(gpus))
    if len(set(numbers)) < len(numbers):
        return []  # torch refuses a list that names a GPU twice
    for number in numbers:
        if instances := gpus[number].mig:  # a process that can see an instance gets that one and nothing else
            return [(number, _as_device(gpus[number], instances[0]))]
    return [(number, gpus[number]) for number in numbers if gpus[number].mig is None]


def _visible_to_rocm(gpus: tuple[Gpu, ...], env: Mapping[str, str]) -> list[tuple[int, Gpu]]:
    """The ROCm runtime narrows the GPUs first, and HIP narrows what is left. A list of ids is not followed."""
    numbered = list(enumerate(gpus))
    for wanted in (env.get("ROCR_VISIBLE_DEVICES"), env.get("HIP_VISIBLE_DEVICES") or env.get("CUDA_VISIBLE_DEVICES")):
        if wanted and "GPU-" not in wanted:
            indices = _by_index([entry.strip() for entry in wanted.split(",")], len(numbered))
            numbered = [numbered[index] for index in dict.fromkeys(indices)]
    return numbered


def order_is_certain(gpus: tuple[Gpu, ...], env: Mapping[str, str]) -> bool:
    """CUDA numbers the fastest GPU first and NVML goes by PCI address, so among mixed models an index is ambiguous."""
    by_name = env.get("CUDA_VISIBLE_DEVICES", "").lstrip().startswith(("GPU-", "MIG-"))
    models = {(gpu.name, gpu.capability) for gpu in gpus if gpu.name or gpu.capability}
    return by_name or len(models) < 2 or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"


def _by_index(entries: list[str], count: int) -> list[int]:
    """The first invalid entry ends the list. As in torch, `1gpu` is 1."""
    numbers = []
    for entry in entries:
        digits = re.match(r"\+?[0-9]{1,9}", entry)
        if not digits or int(digits[0]) >= count:
            break
        numbers.append(int(digits[0]))
    return numbers


def _by_uuid(gpus: tuple[Gpu, ...], entries: list[str]) -> list[int]:
    unnamed = [number for number, gpu in enumerate(gpus) if gpu.uuid is None]  # any of these may be the one meant
    numbers = []
    for entry in entries:
        matches = [number for number, gpu in enumerate(gpus) if (gpu.uuid or "").startswith(entry)]
        if not matches and unnamed:
            matches = [unnamed.pop(0)]
        if len(matches) != 1 or not entry.startswith("GPU-"):
            break
        numbers += matches
    return numbers


def _named_instance(gpus: tuple[Gpu, ...], entry: str) -> list[tuple[int, Gpu]]:
    for number, gpu in enumerate(gpus):
        for instance in gpu.mig or ():
            if (instance.uuid or "").startswith(entry):
                return [(number, _as_device(gpu, instance))]
    # The older `MIG-GPU-<uuid>/<gi>/<ci>`, or instances that were not listed: there is one, of unknown size.
    parent = entry.removeprefix("MIG-").partition("/")[0]
    for number, gpu in enumerate(gpus):
        unlisted = gpu.uuid is None if gpu.mig is None else any(instance.uuid is None for instance in gpu.mig)
        if unlisted or (gpu.mig and (gpu.uuid or "").startswith(parent)):
            largest = max(gpu.mig or (), key=lambda instance: instance.memory or 0, default=MigInstance())
            return [(number, _as_device(gpu, largest._replace(free=None)))]
    return []


def _as_device(gpu: Gpu, instance: MigInstance) -> Gpu:
    name, memory, free, uuid = instance
    return replace(
        gpu, name=name or gpu.name, memory=memory, free=free, reserved=None, uuid=uuid, processes=None, mig=(instance,)
    )
