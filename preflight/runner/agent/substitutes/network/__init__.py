"""Lets a script carry on inside the sandbox's fence. The fence does the refusing; nothing here is needed for safety."""

from __future__ import annotations

import sys
from typing import Any

from ...fence import HELD, Fence
from . import clients, services


def install() -> None:
    """Follow the HTTP clients and the services that the script comes to import."""
    fence = Fence.around_this_process()
    if not fence:
        return

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "sys.excepthook":  # what is held back from now on did not cause this
            fence.append(HELD, "death ")

    sys.addaudithook(audit)
    clients.install(fence)
    services.install(fence)
