"""Just enough of 64-bit little-endian ELF: sections, needed libraries and dynamic symbols, in few small reads."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

from preflight.inputs.files import open_regular
from preflight.records.units import MiB

MAX_READ_BYTES = 64 * MiB  # libtorch_cpu.so's largest table has 7 MiB
MAX_NAME_BYTES = 16384
MAX_NEEDED = 1024
MAX_PATH_BYTES = 4096
MAX_CHAIN = 64  # symbols in one hash bucket; linkers aim for about four

_MAGIC = b"\x7fELF\x02\x01"
_SECTION = struct.Struct("<II16xQQ24x")
_WANTED_SECTIONS = (b".dyn", b".gnu.hash", b".gnu.version_r", b".rodata", b".nv_fatbin", b"__nv_relfatbin")
_SYMBOL = struct.Struct("<IBxH16x")
_VERSION_BYTES = 16
_NOBITS, _WEAK = 8, 2
_DT_NEEDED, _DT_RPATH, _DT_RUNPATH = 1, 15, 29


class Unreadable(ValueError):
    """The file is truncated, lies about itself, or is of another kind."""


class Section(NamedTuple):
    """Where a section lies in its file."""

    offset: int
    size: int


class Dynamic(NamedTuple):
    """What a binary tells the loader."""

    needed: tuple[str, ...]
    rpath: tuple[str, ...]  # searched before LD_LIBRARY_PATH
    runpath: tuple[str, ...]  # searched after it


@contextmanager
def open_elf(path: str) -> Iterator["Elf"]:
    """Open a binary and read its section table. Raises OSError or Unreadable."""
    with open_regular(path) as file:
        with suppress(AttributeError, OSError):  # read-ahead would fetch ten times what is needed
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        yield Elf(file.fileno())


class Elf:
    """An open binary."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._size = os.fstat(descriptor).st_size
        self.sections = self._read_sections()

    def read(self, offset: int, size: int) -> bytes:
        """Read exactly so many bytes."""
        if size > MAX_READ_BYTES or offset + size > self._size:
            raise Unreadable("a table is too large, or lies beyond the end")
        data = os.pread(self._descriptor, size, offset)
        if len(data) < size:
            raise Unreadable("the file has shrunk")
        return data

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        """Read the fields of a `struct` layout."""
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    def _read_sections(self) -> dict[str, Section]:
        magic, table, entry_size, count, names_at = self.unpack("<6s34xQ10xHHH", 0)
        if magic != _MAGIC or entry_size != _SECTION.size or names_at >= count:
            raise Unreadable("not a 64-bit ELF file with a section table")
        headers = list(_SECTION.iter_unpack(self.read(table, count * entry_size)))
        names = self.read(*headers[names_at][2:])
        return {
            _name_at(names, name).decode("latin-1"): Section(offset, size)
            for name, kind, offset, size in headers
            if kind != _NOBITS and names.startswith(_WANTED_SECTIONS, name)
        }

    def _table(self, name: str, entry_size: int = 1) -> bytes:
        offset, size = self.sections.get(name, (0, 0))
        return self.read(offset, size - size % entry_size)

    def dynamic(self) -> Dynamic:
        """Read the libraries that it needs, and the folders that it names for them."""
        entries = list(struct.iter_unpack("<qQ", self._table(".dynamic", 16)))[:MAX_NEEDED]
        start, size = self.sections.get(".dynstr", (0, 0))

        def strings(wanted: int) -> list[str]:
            places = (at for tag, at in entries if tag == wanted and at < size)
            return [os.fsdecode(_name_at(self.read(start + at, min(MAX_PATH_BYTES, size - at)), 0)) for at in places]

        def folders(tag: int) -> tuple[str, ...]:
            return tuple(folder for text in strings(tag) for folder in text.split(":") if folder)

        runpath = folders(_DT_RUNPATH)
        rpath = () if runpath else folders(_DT_RPATH)  # the loader ignores one beside the other
        return Dynamic(tuple(strings(_DT_NEEDED)), rpath, runpath)

    def needed_versions(self) -> list[str]:
        """List the symbol versions that it needs of its libraries, such as `GLIBC_2.32`."""
        table = self._table(".gnu.version_r")
        start, size = self.sections.get(".dynstr", (0, 0))
        names: list[str] = []
        at = 0
        while at + _VERSION_BYTES <= len(table) and len(names) < MAX_NEEDED:
            count, first, following = struct.unpack_from("<2xH4xII", table, at)
            entry = at + first
            for _ in range(min(count, MAX_NEEDED)):
                if entry + _VERSION_BYTES > len(table):
                    raise Unreadable("a version lies beyond its table")
                name, step = struct.unpack_from("<8xII", table, entry)
                names.append(_name_at(self.read(start + name, max(0, min(64, size - name))), 0).decode("latin-1"))
                entry += step
            at = at + following if following else len(table)
        return names

    def undefined_symbols(self) -> list[bytes]:
        """List the symbols that the loader must find elsewhere. It does without weak ones."""
        return self._symbol_names(defined=False)

    def _symbol_names(self, defined: bool) -> list[bytes]:
        symbols = _SYMBOL.iter_unpack(self._table(".dynsym", _SYMBOL.size))
        strings = self._table(".dynstr")
        return [
            _name_at(strings, name)
            for name, info, section in symbols
            if name and bool(section) == defined and (defined or info >> 4 != _WEAK)
        ]

    def exports(self, symbol: bytes, digest: int) -> bool:
        """Say whether it defines a symbol, from the loader's hash table: two small reads in place of megabytes.

        `digest` is `gnu_hash(symbol)`. Equal hashes count as a match, which can only hide a fault, never invent one.
        """
        if ".gnu.hash" not in self.sections:
            return symbol in self._exported
        buckets, first_symbol, buckets_at = self._hash_header
        (index,) = self.unpack("<I", buckets_at + 4 * (digest % buckets))
        if index < max(first_symbol, 1):
            return False
        chain_at = buckets_at + 4 * (buckets + index - first_symbol)
        length = max(1, min(MAX_CHAIN, (self._size - chain_at) // 4))
        for link in self.unpack(f"<{length}I", chain_at):
            if link | 1 == digest | 1:
                return True
            if link & 1:
                return False
        return symbol in self._exported

    @cached_property
    def _hash_header(self) -> tuple[int, int, int]:
        offset = self.sections[".gnu.hash"].offset
        buckets, first_symbol, filter_words = self.unpack("<III", offset)
        if not buckets:
            raise Unreadable("an empty hash table")
        return buckets, first_symbol, offset + 16 + 8 * filter_words

    @cached_property
    def _exported(self) -> frozenset[bytes]:
        return frozenset(self._symbol_names(defined=True))


def gnu_hash(symbol: bytes) -> int:
    """Hash a symbol as the `.gnu.hash` section does."""
    digest = 5381
    for byte in symbol:
        digest = (digest * 33 + byte) & 0xFFFFFFFF
    return digest


def _name_at(strings: bytes, at: int) -> bytes:
    end = strings.find(b"\0", at, at + MAX_NAME_BYTES)
    return strings[at:end] if end >= 0 else b""
