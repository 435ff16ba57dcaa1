"""Finds the user's own line in a stack."""

from __future__ import annotations

import os
import sys
import threading
from functools import lru_cache
from types import FrameType
from typing import Any, Callable, Iterable, Iterator

_PREFLIGHT = os.path.abspath(os.path.join(__file__, "..", "..", "..")) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_GENERATED = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "/tmp/torchinductor_")
_DISPATCH_FILES = ("/_ops.py", "/_compile.py", "/eval_frame.py", "/utils/_device.py")
# They only pass the step on, so their lines say nothing of the job.
_PLUMBING = (
    "accelerate/",
    "deepspeed/",
    "lightning/",
    "lightning_fabric/",
    "pytorch_lightning/",
    "transformers/trainer",
)

USER, LIBRARY, MACHINERY = range(3)

_torch_folder = _PREFLIGHT  # until torch is imported
is_compiling: Callable[[], bool] = bool  # whether torch.compile is tracing the caller, which must then do nothing


def learn_torch(torch: Any) -> None:
    """Tell torch's frames from other libraries' from now on."""
    global _torch_folder, is_compiling
    _torch_folder = os.path.dirname(torch.__file__) + os.sep
    is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
    _owner.cache_clear()


@lru_cache(maxsize=None)
def is_ours(path: str) -> bool:
    """Say whether this file is preflight's."""
    return os.path.abspath(path).startswith(_PREFLIGHT)


def is_users(path: str) -> bool:
    """Say whether this file is the user's own: not part of Python, of an installed package or of preflight."""
    return _owner(path) == USER


def is_machinery(path: str) -> bool:
    """Say whether this file is part of Python, torch or preflight, or was generated."""
    return _owner(path) == MACHINERY


def is_importing(path: str) -> bool:
    """Say whether this file is one of those that search the folders of `sys.path`."""
    return any(name in path for name in ("importlib", "pkgutil", "pkg_resources"))


def is_dispatch(path: str) -> bool:
    """Say whether this file only stands between an operator's caller and its kernel."""
    return is_ours(path) or (path.startswith(_torch_folder) and path.endswith(_DISPATCH_FILES))


@lru_cache(maxsize=8192)
def _owner(path: str) -> int:
    if path.startswith("<"):
        return USER if path == "<string>" else MACHINERY
    if path.startswith((_PREFLIGHT, _torch_folder, _GENERATED)):
        return MACHINERY
    if "-packages" + os.sep in path:
        return LIBRARY
    return MACHINERY if path.startswith(_STANDARD_LIBRARY) else USER


def user_line(stack: Iterable[tuple[str, int]], otherwise: str | None = None) -> str | None:
    """Return `file:line` of the innermost frame of the user's code; without one, `otherwise` or a library's."""
    frames = [frame for frame in stack if _owner(frame[0]) != MACHINERY]
    # A console script is the user's by its place, but only calls the library.
    own = [frame for frame in frames if _owner(frame[0]) == USER and frame[0].endswith((".py", ">"))]
    if not own and not otherwise:
        own = [frame for frame in frames if frame[0].endswith(".py") and not short(frame[0]).startswith(_PLUMBING)]
    if not own:
        return otherwise
    path, line = own[0]
    return f"{short(path)}:{line}"


def short(path: str) -> str:
    """Return a file's name as a report gives it."""
    if _owner(path) == LIBRARY:
        return path.rpartition("-packages" + os.sep)[2]
    return _seen_from(os.getcwd(), path)


@lru_cache(maxsize=256)  # sharded training names a line at each of its thousands of collectives
def _seen_from(folder: str, path: str) -> str:
    relative = os.path.relpath(path, folder)
    return path if relative.startswith("..") else relative


def running_frames() -> Iterator[FrameType]:
    """This thread's frames, innermost first, and then the main thread's, which waits in `backward()` for autograd's."""
    starts = [sys._getframe(1)]
    if threading.get_ident() != threading.main_thread().ident:
        starts += [frame for ident, frame in sys._current_frames().items() if ident == threading.main_thread().ident]
    for start in starts:
        frame: FrameType | None = start
        while frame:
            yield frame
            frame = frame.f_back


def own_frames() -> list[FrameType]:
    """Return the running frames of the script and its libraries, innermost first."""
    return [frame for frame in running_frames() if not is_machinery(frame.f_code.co_filename)]


def running_line() -> str | None:
    """Return the line of the user's code that is running."""
    for frame in running_frames():  # a line's number is slow to work out, and the user's own frame needs no other
        path = frame.f_code.co_filename
        if _owner(path) == USER and path.endswith(".py"):
            return user_line([(path, frame.f_lineno)])
    return user_line((frame.f_code.co_filename, frame.f_lineno) for frame in own_frames())
