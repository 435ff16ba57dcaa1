"""The files that bear on a rehearsal: a checkpoint that is looked for, one that was skipped, and numbered outputs."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import re
import shutil
import sys
from typing import Any, Callable

from ...events import PathMissed
from .. import frames
from ..channel import in_folder, send

MOST_PATHS = 200

_NUMBERED = re.compile(r"\d[^/]*(/[^/]*)?$")  # in its own name, or its folder's
_MAKES_A_FOLDER = re.compile(r"makedirs\(|mkdir\(")


def install() -> None:
    """Watch `os.stat`, through which every test of a path goes."""
    real_stat = os.stat
    sent: set[str] = set()

    def stat(path: Any, **options: Any) -> os.stat_result:
        try:
            return real_stat(path, **options)
        except FileNotFoundError:
            if isinstance(path, (str, os.PathLike)) and len(sent) < MOST_PATHS:
                name = os.path.abspath(os.fsdecode(path))
                if name not in sent and frames.is_users(name) and not _is_about_to_be_made():
                    sent.add(name)
                    send(PathMissed(name))
            raise

    _replace(os, "stat", stat)


def _is_about_to_be_made() -> bool:
    """As in `if not os.path.exists(folder): os.makedirs(folder)`."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frames.is_machinery(frame.f_code.co_filename):
        if frame.f_code.co_name in ("makedirs", "updatecache", "checkcache"):  # the last two are `linecache`'s
            return True
        frame = frame.f_back
    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 : frame.f_lineno + 1]
    return any(map(_MAKES_A_FOLDER.search, lines))


def on_numbered_write(listener: Callable[[], None]) -> None:
    """Have this called whenever the script makes a file such as `sample-200.png`, of which more may follow."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], (str, os.PathLike)) and arguments[2] & os.O_TRUNC:
            path = os.fsdecode(arguments[0])
            if _NUMBERED.search(path) and frames.is_users(path) and not path.startswith(in_folder("")):
                listener()

    sys.addaudithook(audit)


@functools.lru_cache(maxsize=None)
def forgive_removals() -> None:
    """From now on, let the script delete what is not there: an old checkpoint of a step that was skipped."""

    def forgiving(remove: Callable[..., None]) -> Callable[..., None]:
        def forgive(*args: Any, **kwargs: Any) -> None:
            with contextlib.suppress(FileNotFoundError):
                remove(*args, **kwargs)

        return forgive

    for module, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree")):
        _replace(module, name, forgiving(getattr(module, name)))


def _replace(module: Any, name: str, function: Callable[..., Any]) -> None:
    real = getattr(module, name)
    patched = functools.update_wrapper(functools.partial(function), real)  # pathlib would make a function a method
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if real in supported:
            supported.add(patched)
    setattr(module, name, patched)
