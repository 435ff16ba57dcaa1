"""Reports the paths that a script looks for in vain, among which is the checkpoint that it would resume from."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from ...events import PathMissed
from .. import frames
from ..channel import send

MOST_PATHS = 200


def install() -> None:
    """Watch `os.stat`, through which every test of a path goes."""
    real_stat, sent = os.stat, set()

    def stat(path: Any, **options: Any) -> os.stat_result:
        try:
            return real_stat(path, **options)
        except FileNotFoundError:
            if isinstance(path, (str, os.PathLike)) and len(sent) < MOST_PATHS and not _is_about_to_be_made():
                name = os.path.abspath(os.fsdecode(path))
                if name not in sent and frames.is_users(name):
                    sent.add(name)
                    send(PathMissed(name))
            raise

    patched: Any = functools.partial(stat)  # a function would become a method of pathlib's accessor
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        supported.add(patched)
    os.stat = functools.update_wrapper(patched, real_stat)


def _is_about_to_be_made() -> bool:
    caller = sys._getframe(2).f_back
    return caller is not None and caller.f_code.co_name == "makedirs"
