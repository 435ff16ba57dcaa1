"""torch's cache of extensions built at launch, and the tools that build them."""

import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress

from preflight.machine.software.environment import Environment, home
from preflight.machine.software.files import entries, output_of, start_of
from preflight.machine.software.packages import Package
from preflight.records.software import Jit, Lock, Torch
from preflight.records.units import KiB

MAX_BUILDS = 200
NVCC_SECONDS = 2.0


def build_folders(environment: Environment, torch: Torch, environ: Mapping[str, str]) -> dict[str, dict[str, bool]]:
    """The folder of each build that this environment would use, with the names in it."""
    root = environ.get("TORCH_EXTENSIONS_DIR")
    if not root:
        cache = os.path.join(environ.get("XDG_CACHE_HOME") or os.path.join(home(environ), ".cache"), "torch_extensions")
        accelerator = f"cu{torch.cuda}" if torch.cuda else "cpu"
        root = os.path.join(cache, f"py{environment.tag}_{accelerator}".replace(".", ""))
    folders = [os.path.join(root, name) for name, is_folder in entries(root).items() if is_folder]
    return {folder: entries(folder) for folder in folders[:MAX_BUILDS]}


def built_packages(builds: Mapping[str, Mapping[str, bool]]) -> list[Package]:
    packages = []
    for folder, names in builds.items():
        binaries = [os.path.join(folder, name) for name in names if name.endswith(".so")]
        packages.append(Package(os.path.basename(folder), folder, binaries))
    return packages


def read_jit(builds: Mapping[str, Mapping[str, bool]], environment: Environment, environ: Mapping[str, str]) -> Jit:
    path = os.pathsep.join([environ.get("PATH", os.defpath), os.path.dirname(environment.python)])
    commands = {
        "ninja": ["ninja"],
        "cc": [*environ.get("CC", "").split()[:1], "gcc", "clang"],  # triton's choice
        "c++": environ.get("CXX", "").split()[:1] or ["c++"],
    }
    tools = [tool for tool, names in commands.items() if any(shutil.which(name, path=path) for name in names)]
    nvcc = _find_nvcc(environ, path)
    locks = [os.path.join(folder, "lock") for folder, names in builds.items() if "lock" in names]
    return Jit(nvcc and _nvcc_version(nvcc), (*["nvcc"] * bool(nvcc), *tools), _abandoned(locks))


def _find_nvcc(environ: Mapping[str, str], path: str) -> str | None:
    """In torch's order. It looks no further when CUDA_HOME is set, even to a wrong folder."""
    if toolkit := environ.get("CUDA_HOME") or environ.get("CUDA_PATH"):
        return shutil.which("nvcc", path=os.path.join(toolkit, "bin"))
    return shutil.which("nvcc", path=path + os.pathsep + "/usr/local/cuda/bin")


def _nvcc_version(nvcc: str) -> str | None:
    if wrapped := re.match(r"#!.*\nexec (/\S+/nvcc) ", start_of(nvcc, 256)):
        nvcc = wrapped[1]
    toolkit = os.path.dirname(os.path.dirname(os.path.realpath(nvcc)))
    header = start_of(os.path.join(toolkit, "include", "cuda_runtime_api.h"), 16 * KiB)
    if number := re.search(r"#define\s+CUDART_VERSION\s+(\d{1,2})(\d\d)\d\b", header):
        return f"{number[1]}.{int(number[2])}"
    printed = re.search(r"release (\d+\.\d+)", output_of([nvcc, "--version"], NVCC_SECONDS))
    return printed[1] if printed else None


def _abandoned(locks: list[str]) -> tuple[Lock, ...]:
    held = _open_files() if locks else set()
    found = []
    for lock in locks:
        with suppress(OSError):
            if os.path.realpath(lock) not in held:
                found.append(Lock(lock, max(0, int(time.time() - os.stat(lock).st_mtime))))
    return tuple(found)


def _open_files() -> set[str]:
    """A build keeps its lock open. psutil would also stat every file, and so wait on any stalled mount."""
    paths = set()
    for pid in filter(str.isdigit, entries("/proc")):
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    paths.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return paths
