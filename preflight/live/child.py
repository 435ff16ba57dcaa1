"""Running one of `agents/` in the job's interpreter."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from preflight.process import RunningCommand

START = os.path.join(os.path.dirname(os.path.abspath(__file__)), "agents", "start.py")


class Child(RunningCommand):
    """One of `agents/`. `python` is the interpreter with its options, and `env` is laid over our own variables."""

    def __init__(self, python: Sequence[str], agent: str, argument: Any, env: Mapping[str, str] | None = None) -> None:
        super().__init__([*python, START, agent], "", argument, {**os.environ, **(env or {})})

    def _start(self, stack: ExitStack) -> None:
        self._folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="preflight-"))
        self._command = [*self._command, self._folder]
        super()._start(stack)
