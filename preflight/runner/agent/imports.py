"""Acting on a module once the script has imported it. Importing it ourselves would cost RAM, and come too early.

A finder on `sys.meta_path` would not do: other libraries, such as Comet, put theirs in front and ask no other. So the
function that asks the finders is wrapped.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

Action = Callable[[Any], None]

_bootstrap: Any = sys.modules["_frozen_importlib"]
_real_find_spec = _bootstrap._find_spec
_waiting: dict[str, list[Action]] = {}


def after_import(name: str, action: Action) -> None:
    """Call `action` with the module of this name, at once if it is already there."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(action)
    _bootstrap._find_spec = _find_spec


def _find_spec(name: str, *arguments: Any, **options: Any) -> ModuleSpec | None:
    spec: ModuleSpec | None = _real_find_spec(name, *arguments, **options)
    if name in _waiting and spec and hasattr(spec.loader, "exec_module"):
        _follow(spec.loader, name)
    return spec


def _follow(loader: Any, name: str) -> None:
    execute = loader.exec_module

    def execute_and_act(module: ModuleType) -> None:
        execute(module)
        if module.__name__ == name:  # one loader may serve many modules
            for action in _waiting.pop(name, ()):
                action(module)

    loader.exec_module = execute_and_act
