"""What a measurement depends on: the settings that the script read, its local modules, and its libraries."""

from __future__ import annotations

import os
import sys
from typing import Any

SETTING_SUFFIXES = (".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini", ".json", ".py")
MOST_FILES = 500

OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_is_only_read: dict[str, bool] = {}  # by path


def install() -> None:
    """Note each settings file that is opened from now on."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and len(_is_only_read) < MOST_FILES and isinstance(arguments[0], (str, os.PathLike)):
            path = os.fsdecode(arguments[0])
            if path.endswith(SETTING_SUFFIXES) and is_local_file(path):
                is_read = arguments[2] & os.O_ACCMODE == os.O_RDONLY
                path = os.path.abspath(path)
                _is_only_read[path] = is_read and _is_only_read.get(path, True)

    sys.addaudithook(audit)


def is_local_file(path: str) -> bool:
    """Say whether a file is the user's own: not part of Python, of an installed package or of this agent."""
    is_installed = "/site-packages/" in path or "/dist-packages/" in path
    return not (is_installed or path.startswith((_STANDARD_LIBRARY, OUR_FOLDER, "<")))


def report() -> dict[str, Any]:
    """Return the paths of the settings and the local modules, and the versions of the imported libraries."""
    modules, imported = [], {}
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")  # `getattr` would wake a lazy module
        if not isinstance(path, str):
            continue
        if is_local_file(path):
            modules.append(path)
        elif "." not in name and "-packages/" in path:
            imported[name] = path[: path.rindex("-packages/") + len("-packages")]
    return {
        "read": [path for path, is_read in _is_only_read.items() if is_read],
        "modules": [path for path in modules if path.endswith(".py") and os.path.isabs(path)],
        "libraries": _versions(imported),
    }


def _versions(imported: dict[str, str]) -> dict[str, str]:
    """`imported` has the folder of each top-level module. `importlib.metadata` would take a second for this."""
    names, versions = {name.lower() for name in imported}, {}
    for folder in set(imported.values()):
        for entry in os.listdir(folder):
            if entry.endswith(".dist-info"):
                name, _, version = entry[: -len(".dist-info")].partition("-")
                if name.lower() in names or names & _top_level(os.path.join(folder, entry)):
                    versions[name.lower().replace("_", "-")] = version
    return dict(sorted(versions.items()))


def _top_level(dist_info: str) -> set[str]:
    try:
        with open(os.path.join(dist_info, "top_level.txt"), encoding="utf-8") as file:
            return set(file.read().lower().split())
    except OSError:
        return set()
