"""Finding shared libraries where the dynamic loader would, without loading them."""

import os
from collections.abc import Iterable

from preflight.machine.system_files import read_bytes
from preflight.machine.target import Target


def find_libraries(names: Iterable[str], target: Target) -> dict[str, str]:
    """The path of each one that is there."""
    variables = (target.spec.value("launch.env") or {}, target.environ)
    searched = [folder for env in variables for folder in env.get("LD_LIBRARY_PATH", "").split(":") if folder]
    searched = list(filter(os.path.isdir, dict.fromkeys(searched)))
    built_in = [f"/usr/lib/{os.uname().machine}-linux-gnu", "/usr/lib64", "/usr/lib", "/run/opengl-driver/lib"]
    cache = read_bytes(target.path("/etc/ld.so.cache")) or b""
    found = {}
    for name in names:
        places = [os.path.join(folder, name) for folder in searched]
        places += [*_cached(name, cache), *(os.path.join(folder, name) for folder in built_in)]
        if path := next(filter(os.path.isfile, places), None):
            found[name] = path
    return found


def _cached(name: str, cache: bytes) -> list[str]:
    """Every format of the cache ends in a table of NUL-terminated paths, so searching that is enough."""
    ending = b"/" + name.encode(errors="replace") + b"\0"
    return [os.fsdecode(before.rpartition(b"\0")[2] + ending[:-1]) for before in cache.split(ending)[:-1]]
