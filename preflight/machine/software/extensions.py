"""What a package's binaries were built for, and whether they link against this torch."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from preflight.machine.software.elf import Unreadable, gnu_hash, open_elf
from preflight.machine.software.fatbin import Fatbin, cuda_for_ptx, in_order, read_fatbins
from preflight.machine.software.packages import Package
from preflight.machine.software.torch_build import Exports
from preflight.records.software import Extension, KernelGroup
from preflight.records.versions import release, satisfies

MAX_BINARIES = 256  # of one package
SHOWN_SYMBOLS = 3
BITSANDBYTES_TAKES_THE_NEAREST = ">=0.50"  # of the same major version, older first; before, only torch's own

_TORCH_SYMBOL = rb"_Z(?:T[VIS])?N[KRO]*(?:2at|3c10|5torch|6caffe2)|aoti_torch_|torch_"


class Binary(NamedTuple):
    """One shared library of a package."""

    path: str
    fatbins: list[Fatbin] | None  # None: unreadable
    cuda: str | None = None
    torch_symbols: tuple[bytes, ...] = ()


def read_extension(package: Package, exports: Exports) -> Extension | None:
    """Describe a package's binaries. None for one that neither holds kernels nor links to torch."""
    paths = package.binaries
    binaries = [_read_binary(path) for path in paths[:MAX_BINARIES]]
    if not any(binary.fatbins or binary.torch_symbols for binary in binaries):
        return None
    fatbins = [fatbin for binary in binaries for fatbin in binary.fatbins or ()]
    complete = len(paths) <= MAX_BINARIES and all(binary.fatbins is not None for binary in binaries)
    groups = Counter(in_order(fatbin.archs) for fatbin in fatbins) if complete else Counter()
    isa = min((fatbin.ptx_isa for fatbin in fatbins if fatbin.ptx_isa), default=None)
    runtimes = {binary.cuda for binary in binaries if binary.cuda}
    missing = _missing_symbols(binaries, exports)
    lacking = [symbol.decode("latin-1") for symbols in missing or () for symbol in symbols]
    return Extension(
        name=package.name,
        archs=in_order(arch for archs in groups for arch in archs) if complete else None,
        groups=tuple(KernelGroup(*group) for group in groups.most_common()) if len(groups) > 1 else None,
        builds=_tinycudann_builds(paths) if package.name == "tinycudann" else None,
        cuda=runtimes.pop() if len(runtimes) == 1 else None,
        ptx_needs=cuda_for_ptx(isa) if isa else None,
        missing_symbols=None if missing is None else tuple(dict.fromkeys(lacking))[:SHOWN_SYMBOLS],
        partly_links=not all(missing or ()) if lacking else None,
        path=package.path,
    )


def _read_binary(path: str) -> Binary:
    with suppress(OSError, Unreadable), open_elf(path) as elf:
        fatbins = None
        with suppress(Unreadable):
            fatbins = read_fatbins(elf)
        needed = elf.dynamic().needed
        runtime = next((name.split(".")[2] for name in needed if name.startswith("libcudart.so.")), None)
        uses_torch = fatbins or any(name.startswith(("libtorch", "libc10")) for name in needed)
        symbols = filter(re.compile(_TORCH_SYMBOL).match, elf.undefined_symbols()) if uses_torch else ()
        return Binary(path, fatbins, runtime, tuple(symbols))
    return Binary(path, None)


def _missing_symbols(binaries: list[Binary], exports: Exports) -> list[list[bytes]] | None:
    """For each binary that matters: the ones with kernels, or else all that link to torch."""
    linked = [binary for binary in binaries if binary.torch_symbols]
    missing = []
    for binary in [binary for binary in linked if binary.fatbins] or linked:
        symbols = exports.lacks(binary.torch_symbols)
        if symbols is None:
            return None
        for sibling in binaries:  # a package may add to torch's namespaces itself
            if symbols and sibling is not binary:
                with suppress(OSError, Unreadable), open_elf(sibling.path) as elf:
                    symbols = [symbol for symbol in symbols if not elf.exports(symbol, gnu_hash(symbol))]
        missing.append(symbols)
    return missing


def bitsandbytes_library(shipped: Iterable[str], version: str | None, cuda: str, environ: Mapping[str, str]) -> str:
    """Name the file that bitsandbytes would load, among the `shipped` ones or not. It has one for each CUDA version."""
    suffix = ".dll" if sys.platform == "win32" else ".so"
    if override := environ.get("BNB_CUDA_VERSION"):
        return f"libbitsandbytes_cuda{override}{suffix}"
    chosen = release(cuda)[:2]
    if satisfies(version, BITSANDBYTES_TAKES_THE_NEAREST) is not False:
        matches = (re.fullmatch(rf"libbitsandbytes_cuda(\d\d)(\d)\{suffix}", name) for name in shipped)
        versions = sorted((int(match[1]), int(match[2])) for match in matches if match)
        same_major = [one for one in versions if one[:1] == chosen[:1]]
        older = [one for one in same_major if one <= chosen]
        if same_major:
            chosen = older[-1] if older else same_major[0]
    return f"libbitsandbytes_cuda{''.join(map(str, chosen))}{suffix}"


def _tinycudann_builds(paths: list[str]) -> tuple[str, ...] | None:
    """Its loader goes by the capability in each name: `_86_C.so`, or `tinycudann_bindings_86/_C.so`."""
    names = (os.sep.join(path.split(os.sep)[-2:]) for path in paths)
    numbers = {int(match[1]) for name in names if (match := re.search(r"_(\d{2,3})/?_C\.", name))}
    return tuple(f"{number // 10}.{number % 10}" for number in sorted(numbers)) or None
