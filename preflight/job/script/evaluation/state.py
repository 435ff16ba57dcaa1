"""Where we are in the script, and all that it has done so far."""

from __future__ import annotations

import ast
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from preflight.job.scope import is_unresolved
from preflight.job.script.evaluation.names import Frame
from preflight.job.script.evaluation.trace import LibraryCall, ScriptTrace
from preflight.job.script.evaluation.values import CERTAIN, LIKELY, UNKNOWN, Certainty, Items, Table, Value
from preflight.job.script.start import ScriptStart
from preflight.records.source import Source

MAX_STEPS = 40_000  # after half of them, no more functions are entered; real scripts take a few thousand


class OutOfSteps(Exception):
    """The script is too long, or repeats itself too often."""


class CallArguments(NamedTuple):
    """What a function is given."""

    positional: tuple[Value, ...] = ()
    keywords: Mapping[str, Value] = {}
    has_more: bool = False  # `*rest` or `**options` that we cannot see into
    written: tuple[str, ...] = ()  # the keywords that stand in the call itself

    @property
    def values(self) -> list[Value]:
        """All of them."""
        return [*self.positional, *self.keywords.values()]


class Environ(Table):
    """`os.environ`. It is open, because a job may be given variables that we never see."""


class ScriptState(ABC):
    """What the parts of the evaluation share."""

    def __init__(self, file: str, start: ScriptStart) -> None:
        self.start = start
        self.trace = ScriptTrace()
        self.frame = Frame(file, Table({"__name__": Value("__main__"), "__file__": Value(file)}))
        self.line = 1
        self.script_line = 1  # of the statement that we are in, of those at the top of the script
        self.steps = 0
        self.reach: Certainty | None = CERTAIN  # that this line runs; None after `return` or `raise`
        self.may_have_exited = False
        self.writes_are_unsure = False  # in a loop whose turns we cannot count, or in a `try`
        self.is_caught = False
        self.is_guarded = False
        self.started_by: LibraryCall | None = None
        self.argv = _argv(file, start)
        self.environ = _environ(start)

    @abstractmethod
    def run(self, body: list[ast.stmt]) -> None:
        """Follow statements."""

    @abstractmethod
    def call(self, function: Value, arguments: CallArguments) -> Value:
        """Return what a call gives, and record it if it is a library's."""

    @abstractmethod
    def attribute(self, holder: Value, name: str) -> Value:
        """Return `holder.name`."""

    @abstractmethod
    def has_unread_modules(self) -> bool:
        """Say whether a local module is imported whose statements we have not followed."""

    @property
    def certainty(self) -> Certainty:
        """How sure it is that the current line runs."""
        return min(self.reach or Certainty.UNLIKELY, LIKELY if self.may_have_exited else CERTAIN)

    @property
    def write_certainty(self) -> Certainty:
        """How sure it is that what the current line writes is what later lines find."""
        return min(self.reach or Certainty.UNLIKELY, LIKELY if self.writes_are_unsure else CERTAIN)

    @property
    def place(self) -> Source:
        """The current line."""
        return Source("script", file=os.path.basename(self.frame.file), line=self.line)

    def spend(self, steps: int = 1) -> None:
        """Count work. Raises OutOfSteps."""
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise OutOfSteps

    @contextmanager
    def changed(self, **fields: Any) -> Iterator[None]:
        """Give fields other values for a while."""
        before = {name: getattr(self, name) for name in fields}
        vars(self).update(fields)
        try:
            yield
        finally:
            vars(self).update(before)

    def within(self, certainty: Certainty) -> AbstractContextManager[None]:
        """Return a context for code that runs with at most this certainty."""
        return self.changed(reach=min(self.reach or Certainty.UNLIKELY, certainty))

    def record(self, name: str, arguments: CallArguments, receiver: Value = UNKNOWN) -> LibraryCall:
        """Add a call to the trace."""
        call = LibraryCall(
            name,
            self.place,
            self.certainty,
            arguments.positional,
            arguments.keywords,
            arguments.has_more,
            receiver,
            is_caught=self.is_caught,
            is_guarded=self.is_guarded,
            started_by=self.started_by,
            after_unseen=self.trace.unseen,
        )
        self.trace.calls.append(call)
        return call

    def note_unseen(self, is_import: bool = False) -> None:
        """Remember that the current line runs code which we do not follow. An import is taken to make no module."""
        self.trace.unseen = self.trace.unseen or str(self.place)
        if not is_import:
            self.trace.unseen_line = self.trace.unseen_line or self.script_line

    def set_entry(self, holder: Value, key: Value, value: Value | None) -> None:
        """Follow `holder[key] = value` for a dict or `os.environ`. None removes the key."""
        table: Table = holder.held
        if isinstance(table, Environ):
            self.record("os.putenv", CallArguments((key, value or Value(None))))
        certainty = min(self.write_certainty, holder.certainty, key.certainty)
        if not key.is_constant or key.certainty < CERTAIN:
            table.blur()
        if key.is_constant and value is None and certainty == CERTAIN:
            table.entries.pop(key.held, None)
        elif key.is_constant:
            table.set(key.held, value or UNKNOWN, certainty)


def _argv(file: str, start: ScriptStart) -> Items:
    """A word such as `$ARGS` that is no flag's value may stand for any flags."""
    words = start.words or ()
    hides_flags = any(
        word.startswith("$") and (not before.startswith("-") or "=" in before or word in ("$@", "$*"))
        for before, word in zip(("", *words), words, strict=False)
    )
    values = (Value(word, LIKELY if is_unresolved(word) else CERTAIN) for word in (file, *words))
    return Items(values, is_open=hides_flags or start.words is None, is_argv=True)


def _environ(start: ScriptStart) -> Environ:
    scope = start.scope
    variables = {name: Value(text, LIKELY) for name, text in scope.inherited.items()}
    variables |= {name: Value(text) for name, text in scope.exported.items()}
    variables |= {name: UNKNOWN for name, value in variables.items() if is_unresolved(value.held)}
    if start.has_launcher:
        variables |= dict.fromkeys(("RANK", "LOCAL_RANK"), Value("0", LIKELY))
        variables["WORLD_SIZE"] = Value(str(start.counts.world), LIKELY, formula=lambda counts: str(counts.world))
        variables |= dict.fromkeys(("MASTER_ADDR", "MASTER_PORT", "LOCAL_WORLD_SIZE"), UNKNOWN)
    return Environ(variables, is_open=True)
