"""Reports the exception that ends a process."""

from __future__ import annotations

import os
import sys

from . import meeting
from .channel import local_rank, send
from .ties import OUR_FOLDER, is_local_file

# What a mistake of ours raises. torch's own errors pass through our wrappers too, and are other ones.
_SLIPS = (AttributeError, LookupError, NameError, TypeError)


def install() -> None:
    """Hear of uncaught exceptions through the audit event, which outlasts a script's own `sys.excepthook`."""

    def audit(event: str, arguments: tuple[BaseException, ...]) -> None:
        if event == "sys.excepthook":
            report(arguments[2])

    sys.addaudithook(audit)


def report(error: BaseException) -> None:
    """Send the error. A later rank then ends quietly: it may have died of a stand-in's values, and rank 0 goes on."""
    from traceback import walk_tb

    stack = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    lines = [f"{os.path.basename(path)}:{line}" for path, line in stack if is_local_file(path)]
    is_ours = bool(stack) and stack[-1][0].startswith(OUR_FOLDER) and isinstance(error, _SLIPS)
    send({"error": f"{type(error).__name__}: {error}", "line": lines[-1] if lines else None, "is_ours": is_ours})
    if local_rank() and meeting.is_own_slot():
        os._exit(0)
