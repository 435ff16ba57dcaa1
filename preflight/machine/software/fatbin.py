"""The GPU targets that a binary was compiled for, from the headers of its fatbins. Nothing is decompressed.

The layout is undocumented; the tests hold it against `cuobjdump`. Any surprise raises Unreadable.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from preflight.machine.software.elf import Elf, Unreadable

MAX_IMAGES = 50_000  # libtorch_cuda.so has 3,000

_MAGIC = 0xBA55ED50
_PTX, _SASS, _LTO = 1, 2, 8
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_SMALLEST_ENTRY = 48


class Fatbin(NamedTuple):
    """The compiled forms of one source file."""

    archs: frozenset[str]  # `sm_86`, `compute_90`, `sm_90a`
    ptx_isa: tuple[int, int] | None


def read_fatbins(elf: Elf, most: int = MAX_IMAGES) -> list[Fatbin]:
    """List a binary's fatbins. Empty for one without GPU code."""
    at, size = elf.sections.get(".nv_fatbin") or elf.sections.get("__nv_relfatbin") or (0, 0)
    end, steps = at + size, iter(range(MAX_IMAGES))
    found: list[Fatbin] = []
    while at + 16 <= end and len(found) < most:
        _count(steps)
        magic, version, header, length = elf.unpack("<IHHQ", at)
        if not (magic or version or header):  # padding between fatbins
            at += 8
            continue
        stop = at + header + length
        if magic != _MAGIC or version != 1 or header < 16 or stop > end:
            raise Unreadable("not a fatbin")
        found.append(_read_entries(elf, at + header, stop, steps))
        at = stop + -stop % 8
    if found and not any(fatbin.archs for fatbin in found):
        raise Unreadable("only code for link-time optimisation")
    return [fatbin for fatbin in found if fatbin.archs]


def _count(steps: Iterator[int]) -> None:
    if next(steps, None) is None:
        raise Unreadable("too many fatbin entries")


def _read_entries(elf: Elf, at: int, stop: int, steps: Iterator[int]) -> Fatbin:
    archs, isa = set(), None
    while at < stop:
        _count(steps)
        kind, header, payload, minor, major, arch, flags = elf.unpack("<H2xIQ8xHHI8xQ", at)
        at += header + payload
        if header < _SMALLEST_ENTRY or at > stop or kind not in (_PTX, _SASS, _LTO) or not 10 <= arch < 1000:
            raise Unreadable("an unknown fatbin entry")
        suffix = next((letter for bit, letter in _SUFFIXES.items() if flags & bit), "")
        if kind == _SASS:
            archs.add(f"sm_{arch}{suffix}")
        elif kind == _PTX:
            archs.add(f"compute_{arch}{suffix}")
            isa = (major, minor)
    return Fatbin(frozenset(archs), isa)


def in_order(archs: Iterable[str]) -> tuple[str, ...]:
    """Sort targets as torch lists them: machine code first, oldest first."""
    return tuple(sorted(set(archs), key=lambda arch: (arch[0] == "c", len(arch.rstrip("af")), arch)))


def cuda_for_ptx(isa: tuple[int, int]) -> str:
    """Return the first CUDA version whose driver compiles this PTX ISA, from the ISA's release history."""
    major, minor = isa
    if major == 8 and minor > 5:  # CUDA 12.6 brought no new ISA
        minor += 1
    return f"{major + 4}.{minor}" if major >= 7 else "10.0"
