"""The files that bear on a rehearsal: a checkpoint that is looked for, one that was skipped, and numbered outputs."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import re
import shutil
from typing import Any, Callable

from ...events import PathSought
from .. import audit, frames
from ..channel import in_folder, send

MOST_PATHS = 5000

_NUMBERED = re.compile(r"\d[^/]*(/[^/]*)?$")  # in its own name, or its folder's
_MAKES_A_FOLDER = re.compile(r"makedirs\(|mkdir\(")
_NEVER_SEEK = ("makedirs", "updatecache", "checkcache")  # the last two are `linecache`'s
_SEEKS = re.compile(r"resum|restor|recover|load|last|latest|checkpoint")  # in the name of a library's function
_LOOKS = re.compile(r"exists|glob|is_?(dir|file)|listdir|\bls\(|open\(")  # in the user's line that calls a library


class _Search:
    """Reports where the script looks for something before it trains."""

    def __init__(self) -> None:
        self.is_over = False
        self._sent: set[str] = set()

    def note(self, path: object) -> None:
        if self.is_over or not isinstance(path, (str, os.PathLike)) or len(self._sent) >= MOST_PATHS:
            return
        name = os.path.abspath(os.fsdecode(path))
        if name not in self._sent and frames.is_users(name + os.sep) and _may_seek_a_checkpoint():
            self._sent.add(name)
            send(PathSought(name))

    def note_opened(self, path: object, mode: str | None, flags: int) -> None:
        if flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC:
            self.note(path)


_search = _Search()


def install() -> None:
    """Watch what is listed, what is opened, and `os.stat`, through which every test of a path goes."""
    real_stat = os.stat

    def stat(path: Any, **options: Any) -> os.stat_result:
        try:
            return real_stat(path, **options)
        except FileNotFoundError:
            _search.note(path)
            raise

    _replace(os, "stat", stat)
    audit.listen(lambda path: _search.note(path or os.curdir), "os.listdir", "os.scandir")
    audit.listen(_search.note_opened, "open")


def end_the_search() -> None:
    """Training has begun, so the script is no longer looking for a checkpoint to resume from."""
    _search.is_over = True


def _may_seek_a_checkpoint() -> bool:
    """Tell that from a look at a folder that is about to be made, and from a logger's look for its next number."""
    is_through_a_library = False
    for frame in frames.running_frames():
        code = frame.f_code
        if code.co_name in _NEVER_SEEK or frames.is_importing(code.co_filename):
            return False
        if frames.is_users(code.co_filename) or frame.f_globals.get("__name__") == "__main__":
            lines = "".join(linecache.getlines(code.co_filename)[frame.f_lineno - 1 : frame.f_lineno + 1])
            return not _MAKES_A_FOLDER.search(lines) and (not is_through_a_library or bool(_LOOKS.search(lines)))
        if not frames.is_machinery(code.co_filename):
            if _SEEKS.search(code.co_name):
                return True
            is_through_a_library = True
    return False


def on_numbered_write(listener: Callable[[], None]) -> None:
    """Have this called whenever the script makes a file such as `sample-200.png`, of which more may follow."""

    def on_open(path: object, mode: str | None, flags: int) -> None:
        if isinstance(path, (str, os.PathLike)) and flags & os.O_TRUNC:
            name = os.fsdecode(path)
            if _NUMBERED.search(name) and frames.is_users(name) and not name.startswith(in_folder("")):
                listener()

    audit.listen(on_open, "open")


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
