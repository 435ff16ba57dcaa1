"""The interpreter that runs the user's code on this machine, whichever machine is being judged."""

import os

from preflight.machine.software.choice import choose_environment
from preflight.machine.target import Target
from preflight.records.context import Context
from preflight.records.request import Request
from preflight.records.spec import JobSpec


def local_python(ctx: Context, request: Request) -> str:
    """Return the one whose environment was read. A machine file's is not ours to run, so one is then chosen here."""
    if not request.machine and ctx.machine.python.path:
        return ctx.machine.python.path
    environment, _ = choose_environment(Target(JobSpec(), os.environ, request.python), os.environ)
    return environment.python
