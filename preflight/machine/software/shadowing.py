"""Older copies of NVIDIA's libraries that torch would load in place of those that it came with."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from preflight.machine.software.elf import Unreadable, gnu_hash, open_elf
from preflight.machine.software.environment import Distribution, Environment
from preflight.machine.software.files import start_of
from preflight.machine.software.loader import Dependency, DynamicLoader
from preflight.records.software import ShadowedLibrary, Torch
from preflight.records.versions import release, satisfies

# How a library's file name starts: its wheel, and how the names of its functions start.
_LIBRARIES = {
    "libcudnn": ("nvidia-cudnn", b"cudnn"),
    "libnccl": ("nvidia-nccl", b"nccl"),
    "libnvJitLink": ("nvidia-nvjitlink", b"__nvJitLink"),
    "libcublas": ("nvidia-cublas", b"cublas"),
}
_PRELOADS = ">=2.6"  # such a torch opens its wheel's nvJitLink by its path


def find_shadowed(
    links: Iterable[Dependency], loader: DynamicLoader, environment: Environment, torch: Torch
) -> Iterator[ShadowedLibrary]:
    """Yield one finding for each wheel of torch's that does not get loaded. `links` are torch's own."""
    reported = set()
    for link in links:
        start = next((start for start in _LIBRARIES if link.name.startswith(start)), None)
        if not start or start in reported or not link.path:
            continue
        if (start, link.variable) == ("libnvJitLink", "LD_LIBRARY_PATH") and satisfies(torch.version, _PRELOADS):
            continue
        family, functions = _LIBRARIES[start]
        if found := _shadowed(link, link.path, family, functions, loader, environment, torch):
            reported.add(start)
            yield found


def _shadowed(
    link: Dependency,
    path: str,
    family: str,
    functions: bytes,
    loader: DynamicLoader,
    environment: Environment,
    torch: Torch,
) -> ShadowedLibrary | None:
    own_name = f"{family}-cu{(torch.cuda or '').partition('.')[0]}"
    if own_name not in environment.distributions:
        own_name = family  # most wheels for CUDA 13 have no suffix
    own, own_path = environment.distributions.get(own_name), loader.in_a_wheel(link.name)
    if not own or not own_path:
        return None
    if link.variable and os.path.realpath(path) != os.path.realpath(own_path):
        cause, version = link.variable, os.path.realpath(path).rpartition(".so.")[2]
    elif other := _overwritten_by(path, own_name, family, environment):
        cause, version = other, environment.distributions[other].version or ""
    else:
        return None
    missing = _missing_function(link, path, functions)
    known = release(version)[:3]
    is_older = len(known) > 1 and known < release(own.version)[: len(known)]
    if not missing and not is_older:
        return None
    return ShadowedLibrary(link.name, path, version if len(known) > 1 else None, own_name, own.version, cause, missing)


def _overwritten_by(path: str, own: str, family: str, environment: Environment) -> str | None:
    """The wheels for two versions of CUDA install the same files, and the later one wins. Its RECORD has the size."""
    others = [name for name in environment.distributions if name.startswith(f"{family}-cu") and name != own]
    if not others or _installed(path, environment.distributions[own]):
        return None
    return next((name for name in others if _installed(path, environment.distributions[name])), None)


def _installed(path: str, distribution: Distribution) -> bool:
    record = start_of(os.path.join(distribution.folder, "RECORD"))
    listed = re.search(rf"/{re.escape(os.path.basename(path))},[^,]*,(\d+)", record)
    with suppress(OSError):
        return listed is not None and int(listed[1]) == os.path.getsize(path)
    return False


def _missing_function(link: Dependency, path: str, start: bytes) -> str | None:
    """Find a function that its user wants and this copy lacks. Not for libraries whose parts share a prefix."""
    if not link.name.startswith(("libnccl.", "libnvJitLink.", "libcudnn.")):
        return None
    with suppress(OSError, Unreadable), open_elf(link.needed_by) as user, open_elf(path) as library:
        for symbol in user.undefined_symbols():
            if symbol.startswith(start) and not library.exports(symbol, gnu_hash(symbol)):
                return symbol.decode("latin-1")
    return None
