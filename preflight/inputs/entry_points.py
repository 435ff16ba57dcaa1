"""The entry points of installed packages. Importing `importlib.metadata` would add a sixth to a check's run time."""

import os
import sys
from contextlib import suppress


def entry_points(group: str) -> list[tuple[str, str]]:
    """Return the name and the module of each entry point in a group."""
    if not any(map(os.path.isfile, sys.path)) and (found := _from_folders(group)):
        return found
    from importlib import metadata  # it also knows zip archives and frozen programs

    return [(entry.name, entry.module) for entry in metadata.entry_points(group=group)]


def _from_folders(group: str) -> list[tuple[str, str]]:
    distributions: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError):
            for name in os.listdir(folder or "."):
                if name.endswith((".dist-info", ".egg-info")):
                    project = name.rpartition(".")[0].partition("-")[0].lower().replace(".", "_")
                    distributions.setdefault(project, os.path.join(folder, name, "entry_points.txt"))
    return [pair for path in distributions.values() for pair in _listed_in(path, group)]


def _listed_in(path: str, group: str) -> list[tuple[str, str]]:
    pairs, section = [], ""
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as lines:
        for line in map(str.strip, lines):
            name, equals, target = line.partition("=")
            if line.startswith("["):
                section = line.strip("[]")
            elif section == group and equals and not line.startswith(("#", ";")):
                pairs.append((name.strip(), target.partition(":")[0].partition("[")[0].strip()))
    return pairs
