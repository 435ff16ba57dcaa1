"""Reports what a run depends on: the paths and variables that it reads, and its libraries.

Each is sent when it is first seen, since a run may be stopped at any moment.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from ...events import LibrariesImported, PathRead, ShmFileCreated, VariableRead
from .. import frames
from ..channel import send

MOST_PATHS = 2000  # of each kind, in one process

_LOOKUPS = ("get", "getenv", "__contains__", "setdefault")  # the standard library's ways to `os.environ[name]`
_SEARCHERS = ("importlib", "pkgutil", "pkg_resources")  # they list the folders of `sys.path`

_sent_paths: dict[str, set[str]] = {"file": set(), "module": set(), "folder": set()}


def install() -> None:
    """Watch this process from now on."""
    sys.addaudithook(_audit)
    _watch_variables()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "exec":
        _note("module", getattr(arguments[0], "co_filename", None))
    elif event in ("os.listdir", "os.scandir"):
        caller = sys._getframe(1).f_code.co_filename
        if not any(name in caller for name in _SEARCHERS):
            _note("folder", arguments[0] or os.curdir)
    elif event == "open" and arguments[2] & os.O_CREAT:
        _note_new_path(arguments[0])
    elif event == "open" and arguments[2] & os.O_ACCMODE != os.O_WRONLY:
        _note("file", arguments[0])
    elif event in ("os.mkdir", "os.rename"):
        _note_new_path(arguments[1 if event == "os.rename" else 0])


def _note(kind: str, path: object) -> None:
    sent = _sent_paths[kind]
    if not isinstance(path, (str, os.PathLike)) or len(sent) >= MOST_PATHS:
        return
    name = os.fsdecode(path)
    if name not in sent and not name.startswith(("<", "/proc/", "/sys/")) and frames.is_users(name + os.sep):
        sent.add(name)
        send(PathRead(os.path.abspath(name), kind))


def _note_new_path(path: object) -> None:
    """A file in /dev/shm that is written and closed between two looks at the process would otherwise go unseen."""
    if isinstance(path, (str, os.PathLike)):
        name = os.path.normpath(os.fsdecode(path))
        if name.startswith("/dev/shm/") and not os.path.lexists(name):
            send(ShmFileCreated(name))


def _watch_variables() -> None:
    environ_class: Any = type(os.environ)
    real_get, real_keys = environ_class.__getitem__, environ_class.keys
    sent: set[tuple[str, bool]] = set()
    copying = [None]  # the instruction that last asked for all names, as `dict(os.environ)` does

    def note(name: str) -> None:
        frame: Any = sys._getframe(2)
        while frame.f_back and frame.f_code.co_name in _LOOKUPS and not frames.is_users(frame.f_code.co_filename):
            frame = frame.f_back
        path = frame.f_code.co_filename
        is_copy = "_collections_abc" in path or path.endswith(("/os.py", " os>")) or _place(frame) == copying[0]
        by_user = frames.is_users(path)
        if not is_copy and not frames.is_ours(path) and (name, by_user) not in sent:
            sent.add((name, by_user))
            send(VariableRead(name, os.environ.get(name), by_user))

    def get(environ: Any, name: Any) -> Any:
        if not frames.is_compiling() and isinstance(name, str):
            note(name)
        return real_get(environ, name)

    def keys(environ: Any) -> Any:
        copying[0] = _place(sys._getframe(1))
        return real_keys(environ)

    environ_class.__getitem__, environ_class.keys = get, keys


def _place(frame: Any) -> Any:
    return frame.f_code, frame.f_lasti


def report_libraries() -> None:
    """Send the version of each imported distribution, from the very folder that it was imported from.

    `importlib.metadata` would take a second for this.
    """
    names_by_folder: dict[str, set[str]] = {}
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")  # `getattr` would wake a lazy module
        if "." not in name and isinstance(path, str) and "-packages/" in path:
            folder = path[: path.rindex("-packages/") + len("-packages")]
            names_by_folder.setdefault(folder, set()).add(name.lower())
    versions = {}
    for folder, names in names_by_folder.items():
        for entry in os.listdir(folder):
            if entry.endswith(".dist-info"):
                name, _, version = entry[: -len(".dist-info")].partition("-")
                if name.lower() in names or names & _top_level(os.path.join(folder, entry)):
                    versions[name.lower().replace("_", "-")] = version
    send(LibrariesImported(dict(sorted(versions.items()))))


def _top_level(dist_info: str) -> set[str]:
    try:
        with open(os.path.join(dist_info, "top_level.txt"), encoding="utf-8") as file:
            return set(file.read().lower().split())
    except OSError:
        return set()
