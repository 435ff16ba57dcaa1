"""torch's cache of extensions built at launch, and the tools that build them."""

import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress

from preflight.machine.software.elf import Unreadable, open_elf
from preflight.machine.software.environment import Environment, home
from preflight.machine.software.files import entries, start_of
from preflight.machine.software.packages import Package
from preflight.records.software import Jit, Lock, Torch
from preflight.records.units import KiB

MAX_BUILDS = 200
CHUNK_BYTES = 128 * KiB


def build_folders(environment: Environment, torch: Torch, environ: Mapping[str, str]) -> dict[str, dict[str, bool]]:
    """List the folder of each build that this environment would use, with the names in it."""
    root = environ.get("TORCH_EXTENSIONS_DIR")
    if not root:
        cache = os.path.join(environ.get("XDG_CACHE_HOME") or os.path.join(home(environ), ".cache"), "torch_extensions")
        accelerator = f"cu{torch.cuda}" if torch.cuda else "cpu"
        root = os.path.join(cache, f"py{environment.tag}_{accelerator}".replace(".", ""))
    folders = [os.path.join(root, name) for name, is_folder in entries(root).items() if is_folder]
    return {folder: entries(folder) for folder in folders[:MAX_BUILDS]}


def built_packages(builds: Mapping[str, Mapping[str, bool]]) -> list[Package]:
    """Treat each build as a package."""
    packages = []
    for folder, names in builds.items():
        binaries = [os.path.join(folder, name) for name in names if name.endswith(".so")]
        packages.append(Package(os.path.basename(folder), folder, binaries))
    return packages


def read_jit(builds: Mapping[str, Mapping[str, bool]], environment: Environment, environ: Mapping[str, str]) -> Jit:
    """Find what a build at launch would use. No tool is run: the job's variables choose them."""
    path = os.pathsep.join([environ.get("PATH", os.defpath), os.path.dirname(environment.python)])
    commands = {
        "ninja": ["ninja"],
        "cc": environ.get("CC", "").split()[:1] or ["gcc", "clang"],  # Triton's choice
        "c++": environ.get("CXX", "").split()[:1] or ["c++"],
    }
    tools = [tool for tool, names in commands.items() if any(shutil.which(name, path=path) for name in names)]
    nvcc = _find_nvcc(environ, path)
    if nvcc:
        tools.insert(0, "nvcc")
    is_known = not any("$" in environ.get(name, "") for name in ("PATH", "CC", "CXX", "CUDA_HOME", "CUDA_PATH"))
    locks = [os.path.join(folder, "lock") for folder, names in builds.items() if "lock" in names]
    triton_home = environ.get("TRITON_HOME") or home(environ)
    triton_cache = environ.get("TRITON_CACHE_DIR") or os.path.join(triton_home, ".triton", "cache")
    return Jit(
        nvcc=_nvcc_version(nvcc) if nvcc and is_known else None,
        tools=tuple(tools) if is_known else None,
        locks=_abandoned(locks),
        python_headers=_has_python_headers(environment, environ),
        triton_cache=bool(entries(triton_cache, limit=1)),
        operators=_deepspeed_operators(environment),
    )


def _has_python_headers(environment: Environment, environ: Mapping[str, str]) -> bool | None:
    """Debian and Red Hat ship them apart from the interpreter."""
    if not environment.tag or not os.path.isdir(environment.base):
        return None
    names = (f"python{environment.tag}", f"python{environment.tag}m")
    folders = [os.path.join(root, "include", name) for root in (environment.base, environment.prefix) for name in names]
    for variable in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"):
        folders += filter(None, environ.get(variable, "").split(os.pathsep))
    return any("$" in folder or os.path.isfile(os.path.join(folder, "Python.h")) for folder in folders)


def _deepspeed_operators(environment: Environment) -> tuple[str, ...] | None:
    folder = environment.package("deepspeed")
    source = start_of(os.path.join(folder, "git_version_info_installed.py")) if folder else ""
    table = re.search(r"^installed_ops *=.*", source, re.MULTILINE)
    return tuple(re.findall(r"'(\w+)': True", table[0])) if table else None


def _find_nvcc(environ: Mapping[str, str], path: str) -> str | None:
    """In torch's order. It looks no further when CUDA_HOME is set, even to a wrong folder."""
    if toolkit := environ.get("CUDA_HOME") or environ.get("CUDA_PATH"):
        return shutil.which("nvcc", path=os.path.join(toolkit, "bin"))
    return shutil.which("nvcc", path=path + os.pathsep + "/usr/local/cuda/bin")


def _nvcc_version(nvcc: str) -> str | None:
    """Read the text that `nvcc --version` would print. The headers come second: conda mixes them with other nvccs."""
    if wrapped := re.match(r"#!.*\n\s*exec (/\S+/nvcc) ", start_of(nvcc, 256)):
        nvcc = wrapped[1]
    with suppress(KeyError, OSError, Unreadable), open_elf(nvcc) as elf:
        start, size = elf.sections[".rodata"]
        for offset in range(0, size, CHUNK_BYTES):
            constants = elf.read(start + offset, min(CHUNK_BYTES + KiB, size - offset))
            if printed := re.search(rb"tools, release (\d+\.\d+),", constants):
                return printed[1].decode()
    toolkit = os.path.dirname(os.path.dirname(os.path.realpath(nvcc)))
    header = start_of(os.path.join(toolkit, "include", "cuda_runtime_api.h"), 16 * KiB)
    number = re.search(r"#define\s+CUDART_VERSION\s+(\d{1,2})(\d\d)\d\b", header)
    return f"{number[1]}.{int(number[2])}" if number else None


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
