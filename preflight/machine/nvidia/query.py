"""Asks NVML about every GPU. `child.py` runs this file as a script, so it imports nothing of ours and starts fast.

Each line of output is the name of the call about to be made, or an answer: (GPU number or None, key, value).
What a hang or a crash leaves behind is therefore still usable, and its last line names the culprit.
"""

from __future__ import annotations

import ctypes
import gc
import marshal
import os
import sys
from types import ModuleType

TYPE_CHECKING = False  # importing `typing` would cost a third of this process's life
if TYPE_CHECKING:
    from typing import Any

MOST_GPUS = 1024
MOST_NVLINKS = 36
UNCORRECTED, VOLATILE, PEER_READ = 1, 0, 0  # pynvml's own NVML_P2P_CAPS_INDEX_READ is a tuple by mistake
NO_PERMISSION, NO_LIBRARY, GPU_LOST, NO_GPU, UNKNOWN_ERROR = 4, 12, 15, 28, 999
# From a handle, these mean that the GPU cannot be used: no power, no interrupts, off the bus, needs a reset.
UNREACHABLE = (8, 11, GPU_LOST, 16, UNKNOWN_ERROR)

PLAIN_QUERIES = {
    "compute_mode": "nvmlDeviceGetComputeMode",
    "remapped_rows": "nvmlDeviceGetRemappedRows",
    "retirement_pending": "nvmlDeviceGetRetiredPagesPendingStatus",
    "pcie_generation": "nvmlDeviceGetMaxPcieLinkGeneration",
    "pcie_width": "nvmlDeviceGetCurrPcieLinkWidth",
    "pcie_max_width": "nvmlDeviceGetMaxPcieLinkWidth",
}


class FabricInfo(ctypes.Structure):
    """As in nvml.h. Older releases of pynvml give the first field 96 bytes, and so never see the state."""

    _fields_ = (
        ("cluster", ctypes.c_ubyte * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
    )


def tell(line: str) -> None:
    """Send one line to the parent process."""
    sys.stdout.write(f"\n{line}\n")  # the driver may have printed half a line of its own


def answer(gpu: int | None, key: str, value: Any) -> None:
    """Send one answer. marshal needs no import, unlike JSON, and is read far faster than a Python literal."""
    tell(f"answer: {marshal.dumps((gpu, key, value)).hex()}")


class Session:
    """An open connection to NVML."""

    def __init__(self, nvml: Any) -> None:
        self.nvml = nvml
        self.gpu: int | None = None  # the one being asked
        self.error: int | None = None  # of the last call

    def ask(self, function: str, *arguments: Any) -> Any:
        """None where this GPU, driver or version of pynvml has no answer."""
        tell(function if self.gpu is None else f"{function} on GPU {self.gpu}")
        sys.stdout.flush()
        self.error = None
        try:
            return getattr(self.nvml, function)(*arguments)
        except self.nvml.NVMLError as error:
            self.error = error.value
            if self.error == GPU_LOST and self.gpu is not None and function != "nvmlDeviceGetP2PStatus":
                self.report(lost=True)
        except Exception:  # pynvml is older or newer than the driver; a name is garbled, as under some WSL drivers
            pass
        return None

    def report(self, **answers: Any) -> None:
        for key, value in answers.items():
            if value is not None:
                answer(self.gpu, key, value)

    def survey(self) -> None:
        self.ask("nvmlInit")
        count = None if self.error else self.ask("nvmlDeviceGetCount")
        if self.error == NO_GPU:
            count = 0
        if count is None:
            self.report(error=self.error or UNKNOWN_ERROR)
            return
        self.report(count=min(count, MOST_GPUS))
        self.report(driver=self.ask("nvmlSystemGetDriverVersion"), cuda=self.ask("nvmlSystemGetCudaDriverVersion"))
        self.report(libcuda=self.ask("nvmlSystemGetCudaDriverVersion_v2"))
        handles = {}
        for self.gpu in range(min(count, MOST_GPUS)):  # first what every check needs, in case a later call hangs
            handle = self.ask("nvmlDeviceGetHandleByIndex", self.gpu)
            if handle is None:
                self.report(hidden=self.error == NO_PERMISSION, lost=self.error in UNREACHABLE or None)
            else:
                handles[self.gpu] = handle
                self.report(**self.identity(handle))
                self.report(capability=self.ask("nvmlDeviceGetCudaComputeCapability", handle))
                self.report(mig=self.instances(handle), processes=self.processes(handle))
        ring = list(handles.values())
        for (self.gpu, handle), peer in zip(handles.items(), ring[1:] + ring[:1], strict=True):
            self.condition(handle)
            if peer is not handle:
                self.report(peer_status=self.ask("nvmlDeviceGetP2PStatus", handle, peer, PEER_READ))

    def identity(self, handle: Any) -> dict[str, Any]:
        answers = {"name": self.ask("nvmlDeviceGetName", handle), "uuid": self.ask("nvmlDeviceGetUUID", handle)}
        memory = self.ask("nvmlDeviceGetMemoryInfo", handle, getattr(self.nvml, "nvmlMemory_v2", None))
        if memory is None:
            memory = self.ask("nvmlDeviceGetMemoryInfo", handle)
        if memory is not None and memory.total:
            answers |= {"memory": memory.total, "free": memory.free, "reserved": getattr(memory, "reserved", None)}
        return answers

    def instances(self, handle: Any) -> list[dict[str, Any]] | None:
        """None when MIG is off. An empty answer stands for instances that we may not see."""
        mode = self.ask("nvmlDeviceGetMigMode", handle)
        if not mode or not mode[0]:
            return None
        slots = self.ask("nvmlDeviceGetMaxMigDeviceCount", handle)
        found: list[dict[str, Any]] = [{}] if slots is None else []
        for slot in range(min(slots or 0, MOST_GPUS)):
            instance = self.ask("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot)
            if instance is not None:
                found.append(self.identity(instance))
            elif self.error != self.nvml.NVML_ERROR_NOT_FOUND:
                return found or [{}]
        return found

    def processes(self, handle: Any) -> list[tuple[int, int | None]] | None:
        running = self.ask("nvmlDeviceGetComputeRunningProcesses", handle)
        return None if running is None else [(process.pid, process.usedGpuMemory) for process in running]

    def condition(self, handle: Any) -> None:
        for key, function in PLAIN_QUERIES.items():
            self.report(**{key: self.ask(function, handle)})
        self.report(ecc_errors=self.ask("nvmlDeviceGetTotalEccErrors", handle, UNCORRECTED, VOLATILE))
        reasons = self.ask("nvmlDeviceGetCurrentClocksEventReasons", handle)
        if reasons is None:
            reasons = self.ask("nvmlDeviceGetCurrentClocksThrottleReasons", handle)
        self.report(throttle=reasons, nvlinks=self.active_nvlinks(handle), fabric=self.fabric(handle))

    def active_nvlinks(self, handle: Any) -> int | None:
        states = []
        for link in range(MOST_NVLINKS):
            state = self.ask("nvmlDeviceGetNvLinkState", handle, link)
            if state is not None:
                states.append(state)
            elif self.error == self.nvml.NVML_ERROR_INVALID_ARGUMENT or (not states and link):
                break
        return states.count(1) if states else None

    def fabric(self, handle: Any) -> tuple[int, int] | None:
        records = {"": FabricInfo, "V": getattr(self.nvml, "c_nvmlGpuFabricInfoV_t", None)}
        for version, record in records.items():
            if record:
                info = record()
                if self.ask(f"nvmlDeviceGetGpuFabricInfo{version}", handle, ctypes.byref(info)) is not None:
                    return info.state & 0xFF, info.status  # the state is one byte in nvml.h
        return None


def has_library() -> bool:
    """Spares a machine without a driver the import of pynvml, which is most of this process's life."""
    try:
        return sys.platform == "win32" or bool(ctypes.CDLL("libnvidia-ml.so.1"))
    except OSError:
        return False


def import_pynvml() -> ModuleType:
    """Import it without `ctypes.util`, whose imports take as long as its own, for a function that it never calls."""

    def find_library(name: str) -> str | None:
        sys.modules.pop("ctypes.util")
        import ctypes.util

        return ctypes.util.find_library(name)

    stand_in = sys.modules["ctypes.util"] = ModuleType("ctypes.util")
    vars(stand_in)["find_library"] = find_library
    return __import__("pynvml")


if __name__ == "__main__":
    gc.disable()  # this process is too short to gain from it
    sys.path += sys.argv[1:]
    if has_library():
        Session(import_pynvml()).survey()
    else:
        answer(None, "error", NO_LIBRARY)
    answer(None, "done", True)
    sys.stdout.flush()
    os._exit(0)  # NVML's own clean-up is slow, and the kernel does the same
