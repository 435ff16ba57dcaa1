"""What a shell remembers from one command to the next."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from copy import copy

from preflight.job.commands.shell.tokens import ShellError
from preflight.job.scope import Scope

MAX_EFFORT = 3_000_000  # characters read or made, with a price for each step; real scripts take under a tenth
STEP_EFFORT = 20
PARSING_EFFORT = 10  # for each character of a script

Value = str | tuple[str, ...]


class Pass:
    """One reading of a script and of all that it calls.

    Where the script cannot be followed for sure, a hopeful pass takes the likely value and a strict one leaves it
    unknown. What both find is certain.
    """

    def __init__(self, is_strict: bool = False) -> None:
        self.is_strict = is_strict
        self.met_doubt = False
        self._effort = 0

    def may_guess(self) -> bool:
        """Say whether this pass takes the likely value, and remember that there was doubt."""
        self.met_doubt = True
        return not self.is_strict

    def spend(self, characters: int = 0) -> None:
        """Count work. Raises ShellError once there has been too much."""
        self._effort += STEP_EFFORT + characters
        if self.is_spent:
            raise ShellError("it is too long, or repeats itself too often")

    @property
    def is_spent(self) -> bool:
        """Whether the work has reached its limit."""
        return self._effort > MAX_EFFORT


class State:
    """A shell's variables, arguments and folder."""

    def __init__(self, run: Pass, scope: Scope, name: str, arguments: Sequence[str] | None) -> None:
        self.run = run
        self.scope = scope
        self.arguments = None if arguments is None else tuple(arguments)  # None: we were not told
        self.values: dict[str, Value | None] = {"0": name, "BASH_SOURCE": name}  # None: unset
        self.exported: set[str] = set()
        self.removed: set[str] = set()  # by `unset`, perhaps under a condition
        self.exports_all = False
        self.is_open = False  # something that we could not read may have set any variable
        # The first command that was not followed. Forks share it, as what a subshell does to the machine outlasts it.
        self._unseen = [scope.unseen] if scope.unseen else []

    def get(self, name: str) -> Value | None:
        """Return a variable's value, or None if it is unset."""
        if name in self.values:
            return self.values[name]
        if re.fullmatch(r"[@*#]|[0-9]{1,4}", name):
            if self.arguments is None:
                return f"${name}"
            if name.isdigit():
                return next(iter(self.arguments[int(name) - 1 :]), None)
            return str(len(self.arguments)) if name == "#" else self.arguments
        if name == "PWD":
            return os.path.abspath(self.scope.folders[0])
        if name in ("?", "$", "!", "-", "RANDOM", "SECONDS"):
            return f"${name}"
        value = self.scope.variable(name)
        return f"${name}" if value is None and self.is_open and not self.run.may_guess() else value

    def set(self, name: str, value: Value | None, export: bool = False) -> None:
        """Give a variable a value. One that the environment holds stays exported."""
        is_argument = isinstance(value, str) and re.fullmatch(r"\$\{?\d\}?", value)
        self.values[name] = f"${name}" if is_argument else value  # its name says more than `$2` does
        if export or self.exports_all or self.scope.variable(name) is not None:
            self.exported.add(name)

    def forget(self, name: str) -> None:
        """Give a variable a value that only the run knows."""
        self.set(name, f"${name}")

    def note_unseen(self, command: str) -> None:
        """Remember a command that may have made a module, set a variable or freed a port."""
        if not self._unseen:
            self._unseen.append(command)

    def miss(self, command: str) -> None:
        """Remember code that runs in this very shell and that we could not read, so it may change any variable."""
        self.note_unseen(command)
        self.is_open = True
        if self.run.may_guess():
            return
        for name in (*self.values, "CUDA_VISIBLE_DEVICES"):
            if name not in ("0", "BASH_SOURCE") and (name in self.values or self.scope.variable(name) is not None):
                self.forget(name)

    def environment(self) -> Scope:
        """Return the scope of a command that the shell starts."""
        values = {name: self.values[name] for name in sorted(self.exported) if name in self.values}
        scope = self.scope.without(self.removed.union(name for name, value in values.items() if value is None))
        scope = scope._replace(unseen=next(iter(self._unseen), None))
        return scope.exporting({name: value for name, value in values.items() if isinstance(value, str)})

    def fork(self) -> State:
        """Return a copy, for a subshell or a branch."""
        self.run.spend(len(self.values))
        twin = copy(self)
        twin.values, twin.exported, twin.removed = dict(self.values), set(self.exported), set(self.removed)
        return twin

    def join(self, branch: State) -> None:
        """Take in a branch that may or may not have run. The likely value is the first that was given."""
        self.exported |= branch.exported
        self.removed |= branch.removed
        self.is_open |= branch.is_open
        for name, value in branch.values.items():
            if value != self.get(name):
                if not self.run.may_guess():
                    self.values[name] = f"${name}"
                elif self.get(name) in (None, "", f"${name}"):
                    self.values[name] = value
        if branch.arguments != self.arguments:
            self.arguments = None
        folders = tuple(dict.fromkeys(self.scope.folders + branch.scope.folders))[:8]
        self.scope = branch.scope._replace(folders=folders)
