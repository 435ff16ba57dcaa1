"""The interpreter that runs the user's code on this machine, whichever machine is being judged."""

import shutil
import sys
from importlib.util import find_spec

from preflight.records.context import Context


def local_python(ctx: Context, chosen: str | None) -> str:
    """`chosen` is `--python`. A machine file's interpreter is not ours to run."""
    if ctx.is_local and ctx.machine.python.path:
        return ctx.machine.python.path
    return chosen or (sys.executable if find_spec("torch") else shutil.which("python") or sys.executable)
