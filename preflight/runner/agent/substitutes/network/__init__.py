"""Lets a script carry on inside the sandbox's fence. The fence does the refusing; nothing here is needed for safety."""

from __future__ import annotations

from ... import audit
from ...fence import HELD, Fence
from . import clients, services


def install() -> None:
    """Follow the HTTP clients and the services that the script comes to import."""
    fence = Fence.around_this_process()
    if not fence:
        return
    # What is held back after an uncaught exception did not cause it.
    audit.listen(lambda *arguments: fence.append(HELD, "death "), "sys.excepthook")
    clients.install(fence)
    services.install(fence)
