"""Which build of torch an environment holds, and which symbols it offers to extensions."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from preflight.machine.software.elf import Elf, Unreadable, gnu_hash, open_elf
from preflight.machine.software.environment import Environment
from preflight.machine.software.fatbin import in_order, read_fatbins
from preflight.machine.software.files import entries, start_of
from preflight.records.software import Torch
from preflight.records.versions import release

SAMPLED_FATBINS = 32  # nearly all of libtorch_cuda.so's are alike

_TARGET = rb"(?:sm|compute)_[1-9]\d\d?[af]?"


def read_torch(folder: str | None, environment: Environment) -> Torch:
    """Describe the torch in this folder."""
    if folder is None:
        return Torch(installed=False)
    source = start_of(os.path.join(folder, "version.py"))
    lines = re.findall(r"""^(\w+)[ \t]*(?::[^=\n]*)?=[ \t]*(?:None|['"]([^'"\n]*)['"])""", source, re.MULTILINE)
    stated = dict(lines)
    version, cuda = stated.get("__version__") or None, stated.get("cuda")
    if not cuda:
        return Torch(True, version, _other_flavour(stated))
    return Torch(True, version, "cuda", cuda, _archs(_libraries(folder, environment)), _nccl(environment, cuda))


def _other_flavour(stated: dict[str, str]) -> str | None:
    if "cuda" not in stated:  # the file could not be read
        return None
    if stated.get("hip"):
        return "rocm"
    if stated.get("xpu") or "+xpu" in stated.get("__version__", ""):
        return "xpu"
    return "cpu"


def _libraries(folder: str, environment: Environment) -> dict[str, str]:
    """conda-forge keeps most of them in the environment's own `lib`."""
    found: dict[str, str] = {}
    for lib in (os.path.join(folder, "lib"), os.path.join(environment.prefix, "lib")):
        if "libtorch_cpu.so" not in found:
            names = (name for name in entries(lib) if name.startswith(("libtorch", "libc10", "libcaffe2")))
            found = {name: os.path.join(lib, name) for name in names if name.endswith(".so")} | found
    return found


def _archs(libraries: dict[str, str]) -> tuple[str, ...] | None:
    with suppress(KeyError, OSError, Unreadable), open_elf(libraries["libtorch_python.so"]) as elf:
        if listed := _arch_flags(elf.read(*elf.sections[".rodata"])):
            return listed
    with suppress(KeyError, OSError, Unreadable, IndexError), open_elf(libraries["libtorch_cuda.so"]) as elf:
        return in_order(Counter(fatbin.archs for fatbin in read_fatbins(elf, SAMPLED_FATBINS)).most_common()[0][0])
    return None


def _arch_flags(constants: bytes) -> tuple[str, ...]:
    """The string behind `torch.cuda.get_arch_list()`. The linker may join it to the end of another."""
    runs = []
    for word in (b"sm_", b"compute_"):  # a literal start lets the search skip ahead
        runs += re.findall(word + rb"[1-9]\d\d?[af]?(?: " + _TARGET + rb"){0,63}(?=\0)", constants)
    return tuple(max(runs, key=len, default=b"").decode().split())


def _nccl(environment: Environment, cuda: str) -> str | None:
    version = environment.release_of(f"nvidia-nccl-cu{cuda.partition('.')[0]}")
    if not version:
        from_conda = [name for name in entries(f"{environment.prefix}/conda-meta") if name.startswith("nccl-")]
        version = from_conda[0].split("-")[1] if from_conda else None
    return ".".join(map(str, release(version)[:3])) or None


class Exports:
    """The symbols of torch's libraries. Each is opened when it is first needed, and closed with `files`."""

    def __init__(self, folder: str | None, environment: Environment, files: ExitStack) -> None:
        self._paths = _libraries(folder, environment) if folder else {}
        self._files = files
        self._open: dict[str, Elf] = {}
        self._known: dict[bytes, bool] = {}

    def lacks(self, symbols: Iterable[bytes]) -> list[bytes] | None:
        """List those of the symbols that torch does not offer. None when its libraries cannot be read."""
        if not {"libc10.so", "libtorch_cpu.so"} <= self._paths.keys():
            return None
        try:
            return [symbol for symbol in symbols if not self._has(symbol)]
        except (OSError, Unreadable):
            return None

    def _has(self, symbol: bytes) -> bool:
        if symbol not in self._known:
            digest = gnu_hash(symbol)
            names = ("libtorch_cpu.so", *self._paths)
            self._known[symbol] = any(self._library(name).exports(symbol, digest) for name in names)
        return self._known[symbol]

    def _library(self, name: str) -> Elf:
        if name not in self._open:
            self._open[name] = self._files.enter_context(open_elf(self._paths[name]))
        return self._open[name]
