"""The one audit hook. Python calls each hook for every `id()` and `frame.f_code`, so several would slow a script."""

from __future__ import annotations

import sys
from typing import Any, Callable

_listeners: dict[str, list[Callable[..., None]]] = {}


def listen(listener: Callable[..., None], *events: str) -> None:
    """Have a function called with the arguments of each of these audit events."""
    if not _listeners:
        sys.addaudithook(_hook)
    for event in events:
        _listeners.setdefault(event, []).append(listener)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _listeners:
        for listener in _listeners[event]:
            listener(*arguments)
