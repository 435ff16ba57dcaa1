"""Reports the exception that ends a process."""

from __future__ import annotations

import linecache
import os
import re
import sys

from ...events import ErrorRaised
from .. import audit, barrier, blame, frames
from ..channel import local_rank, send

# What a mistake of ours raises. torch's own errors pass through our wrappers too, and are other ones.
_SLIPS = (AttributeError, LookupError, NameError, TypeError)

_FROM_A_WORKER = re.compile(r"^\w+: Caught \w+ in DataLoader worker")
_FRAME = re.compile(r'^  File "(.+)", line (\d+)', re.MULTILINE)


class CutShort(StopIteration):
    """The rehearsal has ended a loader before its time."""


def install() -> None:
    """Hear of uncaught exceptions through the audit event, which outlasts a script's own `sys.excepthook`."""
    audit.listen(lambda hook, kind, error, traceback: report(error), "sys.excepthook")


def report(error: BaseException) -> None:
    """Send the error. A later rank then ends quietly: it may have died of a stand-in's values, and rank 0 goes on."""
    from traceback import walk_tb

    error = _failed_import(error) or error
    stack = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    text = f"{type(error).__name__}: {error}"
    if _FROM_A_WORKER.search(text):  # its message is the worker's traceback
        stack += [(path, int(line)) for path, line in _FRAME.findall(text)]
        text = _last_exception(text)
    own_lines = [(path, line) for path, line in reversed(stack) if frames.is_users(path) and path != "<string>"]
    raised = ErrorRaised(
        text=text,
        line=frames.user_line(own_lines),
        command=" ".join(sys.argv),
        failed_child=_failed_child(error),
        is_ours=bool(stack) and frames.is_ours(stack[-1][0]) and isinstance(error, _SLIPS),
        was_cut_short=isinstance(error, CutShort) or isinstance(error.__cause__, CutShort),
        is_systems=_is_systems(error, stack),
        is_in_model=_is_in_model(stack),
        follows_invented_value=blame.follows_invented_value(),
        is_name_set_elsewhere=bool(stack) and _is_name_set_in(stack[-1][0], text),
    )
    send(raised)
    if local_rank() and barrier.is_own_slot():
        os._exit(0)


def _is_systems(error: BaseException, stack: list[tuple[str, int]]) -> bool:
    from subprocess import SubprocessError

    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    lacks_a_variable = isinstance(error, KeyError) and bool(stack) and stack[-1][0].endswith(("/os.py", " os>"))
    return lacks_a_variable or any(isinstance(one, (OSError, MemoryError, SubprocessError)) for one in chain)


def _is_name_set_in(path: str, error: str) -> bool:
    """As `best_state` is, under `if score > best_score:` at the top level of a script."""
    import symtable

    missing = re.match(r"NameError: name '(\w+)'", error)
    if not missing:
        return False
    try:
        table = symtable.symtable("".join(linecache.getlines(path)), path, "exec")
        return table.lookup(missing[1]).is_assigned()
    except (KeyError, SyntaxError, ValueError):
        return False


def _is_in_model(stack: list[tuple[str, int]]) -> bool:
    return any(path.endswith(("torch/nn/modules/module.py", "torch/autograd/graph.py")) for path, _ in stack)


def _last_exception(traceback: str) -> str:
    """It starts at the first line after the last frame that is not indented."""
    return re.split(r"\n(?=\S)", traceback.rpartition('  File "')[2], maxsplit=1)[-1].strip()


def _failed_import(error: BaseException) -> BaseException | None:
    """Libraries that import lazily wrap a missing module in errors of their own."""
    causes = [error]
    while causes[-1].__cause__ and causes[-1].__cause__ not in causes:
        causes.append(causes[-1].__cause__)
    is_wrapped = isinstance(causes[-1], ImportError) and str(causes[-1]) in str(error)
    return causes[-1] if is_wrapped else None


def _failed_child(error: BaseException) -> str | None:
    """Return the command of the subprocess whose own exception this error may only be passing on."""
    from subprocess import CalledProcessError

    if not isinstance(error, CalledProcessError) or error.returncode != 1:
        return None
    return " ".join(map(str, error.cmd)) if isinstance(error.cmd, (list, tuple)) else str(error.cmd)
