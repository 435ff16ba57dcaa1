"""Which files the dynamic loader would take for a binary, by the search order of ld.so(8). Nothing is loaded."""

import os
import re
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from preflight.machine.software.elf import Dynamic, Unreadable, open_elf
from preflight.machine.software.environment import Environment
from preflight.machine.software.files import entries, name_set
from preflight.machine.system_files import read_bytes
from preflight.records.versions import release

MAX_LIBRARIES = 96  # of one binary; OpenCV brings 40
CACHE = "/etc/ld.so.cache"


class Dependency(NamedTuple):
    """A library that a binary needs."""

    name: str
    needed_by: str
    path: str | None  # None: it is not found. Empty: it is the system's
    variable: str | None = None  # LD_LIBRARY_PATH or LD_PRELOAD, where that chose the file


class DynamicLoader:
    """The loader of one process, which loads each name only once."""

    def __init__(self, environment: Environment, environ: Mapping[str, str]) -> None:
        self._environment = environment
        self._library_path = [folder or "." for folder in _split(environ.get("LD_LIBRARY_PATH"), "[:;]")]
        self._preloaded = _split(environ.get("LD_PRELOAD"), "[: ]")
        self._listings: dict[str, set[str]] = {}
        self._loaded: set[str] = set()

    @property
    def is_understood(self) -> bool:
        """Say whether this is glibc with its usual cache. musl, Nix and Guix search in ways of their own."""
        python = os.path.realpath(self._environment.python)
        return b"/libc.so.6\0" in self._cache and not python.startswith(("/nix/", "/gnu/", "/cvmfs/"))

    def load(self, binary: str) -> list[Dependency]:
        """List what a binary needs and is not loaded yet. Only libraries that come with packages are looked into."""
        links: list[Dependency] = []
        waiting = deque([(binary, self._interpreter_rpath)])
        while waiting and len(links) < MAX_LIBRARIES:
            path, inherited = waiting.popleft()
            dynamic = _read_dynamic(path)
            rpath = (*dynamic.rpath, *inherited)
            for name in (*dynamic.needed, *self._opened_later(path)):
                if name in self._loaded or "/" in name:
                    continue
                self._loaded.add(name)
                link = self._find(name, path, () if dynamic.runpath else rpath, dynamic.runpath)
                links.append(link)
                if link.path and not link.variable and name in dynamic.needed:
                    waiting.append((link.path, rpath))
        return links

    def in_a_wheel(self, name: str) -> str | None:
        """Find a library of torch's or NVIDIA's wheels. Python code loads these, wherever the loader would look."""
        return self._in_folders(name, self._wheel_folders)

    def _find(self, name: str, needed_by: str, rpath: Iterable[str], runpath: Iterable[str]) -> Dependency:
        if path := next((path for path in self._preloaded if os.path.basename(path).startswith(name)), None):
            return Dependency(name, needed_by, path, "LD_PRELOAD")
        if path := self._in_folders(name, rpath):
            return Dependency(name, needed_by, path)
        if path := self._in_folders(name, self._library_path):
            return Dependency(name, needed_by, path, "LD_LIBRARY_PATH")
        if path := self._in_folders(name, runpath) or self.in_a_wheel(name):
            return Dependency(name, needed_by, path)
        return Dependency(name, needed_by, "" if self._is_in_the_system(name) else None)

    def _opened_later(self, library: str) -> list[str]:
        """cuDNN is a small library that opens the real ones, by name, at the first convolution."""
        folder, name = os.path.split(library)
        if not name.startswith("libcudnn.so."):
            return []
        ending = name.removeprefix("libcudnn")
        return sorted(part for part in self._listing(folder) if part.startswith("libcudnn_") and part.endswith(ending))

    def _in_folders(self, name: str, folders: Iterable[str]) -> str | None:
        return next((os.path.join(folder, name) for folder in folders if name in self._listing(folder)), None)

    def _listing(self, folder: str) -> set[str]:
        if folder not in self._listings:
            self._listings[folder] = name_set(folder)
        return self._listings[folder]

    def _is_in_the_system(self, name: str) -> bool:
        if b"/" + os.fsencode(name) + b"\0" in self._cache:
            return True
        triplet = f"{os.uname().machine}-linux-gnu"
        folders = [f"{root}/{lib}" for root in ("", "/usr") for lib in (f"lib/{triplet}", "lib64", "lib")]
        folders.append(os.path.join(self._environment.prefix, "lib"))
        return any(os.path.exists(os.path.join(folder, name)) for folder in folders)

    @cached_property
    def _cache(self) -> bytes:
        return read_bytes(CACHE) or b""

    @cached_property
    def _interpreter_rpath(self) -> tuple[str, ...]:
        return _read_dynamic(os.path.realpath(self._environment.python)).rpath

    @cached_property
    def _wheel_folders(self) -> list[str]:
        torch = self._environment.package("torch")
        folders = [os.path.join(torch, "lib")] if torch else []
        for site in self._environment.folders:
            if "nvidia" in site.names:
                nvidia = os.path.join(site.path, "nvidia")
                folders += [os.path.join(nvidia, name, "lib") for name in entries(nvidia)]
            if "cusparselt" in site.names:
                folders.append(os.path.join(site.path, "cusparselt", "lib"))
        return folders


def newer_glibc(binary: str) -> str | None:
    """Return the version of glibc that a binary needs, where this system's is older."""
    with suppress(OSError, ValueError), open_elf(binary) as elf:
        present = release((os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc "))
        versions = [name.removeprefix("GLIBC_") for name in elf.needed_versions() if name.startswith("GLIBC_")]
        needed = max(versions, key=release, default=None)
        return needed if present and release(needed) > present else None
    return None


def _split(text: str | None, separators: str) -> list[str]:
    return re.split(separators, text) if text else []


def _read_dynamic(path: str) -> Dynamic:
    """Read a binary's needs and search paths, with `$ORIGIN` filled in. One that cannot be read needs nothing."""

    def expanded(folders: tuple[str, ...]) -> tuple[str, ...]:
        origin = os.path.dirname(path)
        return tuple(os.path.normpath(one.replace("${ORIGIN}", origin).replace("$ORIGIN", origin)) for one in folders)

    with suppress(OSError, Unreadable), open_elf(path) as elf:
        dynamic = elf.dynamic()
        return Dynamic(dynamic.needed, expanded(dynamic.rpath), expanded(dynamic.runpath))
    return Dynamic((), (), ())
