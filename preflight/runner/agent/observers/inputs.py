"""Reports what a run depends on: the paths and variables that it reads, and its libraries.

Each is sent when it is first seen, since a run may be stopped at any moment.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from ...events import LibrariesImported, PathRead, PathWritten, ShmFileCreated, VariableRead
from .. import audit, frames
from ..channel import RANK, send
from ..imports import after_import

MOST_PATHS = 2000  # of each kind, in one process

_LOOKUPS = ("get", "getenv", "__contains__", "setdefault", "expandvars")  # the standard library's ways to a variable
_PATH_TYPES = (str, bytes, os.PathLike)

_sent_paths: dict[str, set[str]] = {"file": set(), "module": set(), "folder": set(), "written": set()}


def install() -> None:
    """Watch this process from now on."""
    audit.listen(lambda code: _note("module", getattr(code, "co_filename", None)), "exec")
    audit.listen(_note_listed, "os.listdir", "os.scandir")
    audit.listen(_note_opened, "open")
    audit.listen(_note_made, "os.mkdir")
    audit.listen(lambda source, target, *folders: _note_made(target), "os.rename")
    _watch_variables()
    after_import("datasets.data_files", _watch_datasets)


def note_written(path: object) -> None:
    """Report a file that the run replaces, or a folder that it makes or adds to: the real job will change it too."""
    _note("written", path)


def _note_listed(path: object) -> None:
    caller = sys._getframe(2).f_code.co_filename  # beyond the audit hook
    if not frames.is_importing(caller):
        _note("folder", path or os.curdir)


def _note_made(path: object, *options: object) -> None:
    _note_new_path(path)
    note_written(path)


def _note_opened(path: object, mode: str | None, flags: int) -> None:
    if not isinstance(path, _PATH_TYPES):
        return
    if flags & os.O_CREAT:
        _note_new_path(path)
    if flags & (os.O_TRUNC | os.O_EXCL):
        note_written(path)
    elif flags & os.O_ACCMODE == os.O_WRONLY:  # what it only appends to may be its data as well
        note_written(os.path.dirname(os.path.abspath(path)))
    elif not flags & os.O_APPEND:
        _note("file", path)


def _note(kind: str, path: object) -> None:
    sent = _sent_paths[kind]
    if not isinstance(path, _PATH_TYPES) or len(sent) >= MOST_PATHS:
        return
    name = os.fsdecode(path)
    if name in sent or name.startswith(("<", "/proc/", "/sys/")) or not frames.is_users(name + os.sep):
        return
    sent.add(name)
    if kind == "written":
        send(PathWritten(os.path.abspath(name)))
    else:
        send(PathRead(os.path.abspath(name), kind))


def _watch_datasets(module: Any) -> None:
    """Once `datasets` has a file in its cache, it only looks at that file's time, and never opens it."""
    real_resolve = module.resolve_pattern

    def resolve_pattern(*arguments: Any, **options: Any) -> Any:
        paths = real_resolve(*arguments, **options)
        for path in paths:
            _note("file", path)
        return paths

    module.resolve_pattern = resolve_pattern


def _note_new_path(path: object) -> None:
    """A file in /dev/shm that is written and closed between two looks at the process would otherwise go unseen."""
    if isinstance(path, _PATH_TYPES):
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
        if isinstance(name, str) and name != RANK and not frames.is_compiling():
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
