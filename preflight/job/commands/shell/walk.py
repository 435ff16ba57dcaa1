"""Following a script from top to bottom, to list the programs that it would start."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from preflight.job.commands.shell import builtins
from preflight.job.commands.shell.conditions import holds, negated
from preflight.job.commands.shell.expansion import Expander, matches
from preflight.job.commands.shell.state import PARSING_EFFORT, State
from preflight.job.commands.shell.syntax import (
    Body,
    Branches,
    Case,
    Chain,
    Compound,
    For,
    Function,
    Node,
    Pipeline,
    Simple,
    parse,
)
from preflight.job.commands.shell.tokens import Arithmetic, Letters, Place, ShellError, literal
from preflight.job.scope import Scope
from preflight.records.errors import InputError

MAX_DEPTH = 60  # of compound commands, functions, `source` and `eval` together
MAX_TURNS = 32

Status = bool | None  # None: only the run can know


class ShellCall(NamedTuple):
    """A program that the script would start."""

    words: tuple[str, ...]
    scope: Scope
    place: Place
    is_certain: bool  # under no condition that we could not work out
    stdin: str | None  # a here-document


class Walk:
    """One way through a script, which collects its calls."""

    def __init__(self, state: State) -> None:
        self.calls: list[ShellCall] = []
        self._state = state
        self._functions: dict[str, Node] = {}
        self._locals: list[builtins.Shadowed] = []
        self._sourced: list[str] = []
        self._is_certain = True
        self._depth = 0
        self._jumps = 0  # how often `break` or `continue` was met

    def script(self, text: str) -> Status:
        """Follow a script. Raises ShellError, and keeps the calls before that point."""
        self._state.run.spend(len(text) * PARSING_EFFORT)
        return self._body(parse(text), ends=("exit", "return"))

    def _body(self, nodes: Iterable[Node], ends: Sequence[str] = ()) -> Status:
        """An `exit` under a condition is passed over: it is mostly a usage message, and the job is what follows."""
        status: Status = True
        for node in nodes:
            if isinstance(node, Simple) and node.words and literal(node.words[0]) in ends:
                return None
            status = self._node(node)
        return status

    def _node(self, node: Node) -> Status:
        self._state.run.spend()
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH:
                raise ShellError(f"it calls itself, or is nested more than {MAX_DEPTH} levels deep")
            return self._follow(node)
        finally:
            self._depth -= 1

    def _follow(self, node: Node) -> Status:
        match node:
            case Simple():
                return self._simple(node)
            case Chain():
                return self._chain(node)
            case Pipeline():
                return self._pipeline(node)
            case Compound(body, False):
                return self._body(body)
            case Compound(body, True):
                self._apart(body, self._is_certain)
            case Function(name, body):
                self._functions[name] = body
            case Branches():
                self._branches(node)
            case Case():
                self._case(node)
            case For():
                self._for(node)
        return None

    def _pipeline(self, pipeline: Pipeline) -> Status:
        if len(pipeline.stages) == 1:  # `! command`
            return negated(self._node(pipeline.stages[0]))
        for stage in pipeline.stages:
            self._apart((stage,), self._is_certain)
        return None

    def _branches(self, branches: Branches) -> None:
        if branches.repeats and len(branches.arms) == 1:
            self._while(*branches.arms[0])
        else:
            self._choose((self._body(condition), body) for condition, body in branches.arms)

    def _apart(self, body: Body, is_certain: bool) -> State:
        """Runs it on a copy of the state, and returns the copy."""
        state, was_certain = self._state, self._is_certain
        self._state, self._is_certain = state.fork(), is_certain
        try:
            self._body(body)
            return self._state
        finally:
            self._state, self._is_certain = state, was_certain

    def _maybe(self, *bodies: Body) -> None:
        for branch in [self._apart(body, is_certain=False) for body in bodies]:
            self._state.join(branch)

    def _choose(self, arms: Iterable[tuple[Status, Body]]) -> None:
        possible: list[Body] = []
        for status, body in arms:
            if status and not possible:
                self._body(body)
                return
            possible += [body] if status is not False else []
            if status:
                break
        self._maybe(*possible)

    def _chain(self, chain: Chain) -> Status:
        """After `&&`, a program is taken to have succeeded; only a test can leave that open."""
        status, previous = self._node(chain.first), chain.first
        for needs, node in chain.rest:
            if status is needs or (status is None and needs and not _is_test(previous)):
                status, previous = self._node(node), node
            elif status is None:
                self._maybe((node,))
        return status

    def _case(self, case: Case) -> None:
        expander = self._expander(unset_is_empty=True)
        subject = expander.text(case.subject)

        def fits(results: set[Status]) -> Status:
            return True if True in results else None if None in results else False

        self._choose(
            (fits({matches(subject, expander.text(pattern)) for pattern in patterns}), body)
            for patterns, body in case.arms
        )

    def _for(self, loop: For) -> None:
        items = self._state.arguments if loop.items is None and loop.name else self._expander().fields(loop.items or ())
        known = list(takewhile(lambda item: not re.search(r"[$*?{]", item), (items or ())[:MAX_TURNS]))
        jumps = self._jumps
        for item in known:
            if self._jumps == jumps:
                self._state.set(loop.name, item)
                self._body(loop.body)
        if self._jumps != jumps or not loop.name or items is None or len(known) < len(items):
            self._state.forget(loop.name)
            self._maybe(loop.body)

    def _while(self, condition: Body, body: Body) -> None:
        """A loop over the arguments is followed turn by turn. Of any other, one turn stands for them all."""
        for _ in range(MAX_TURNS):
            arguments, jumps = self._state.arguments, self._jumps
            if (status := self._body(condition)) is False:
                return
            if status is None or not arguments:
                break
            self._body(body)
            if self._state.arguments == arguments or self._jumps != jumps:
                break
        self._maybe(body)

    def _expander(self, unset_is_empty: bool = False) -> Expander:
        return Expander(self._state, self._output_of, unset_is_empty)

    def _output_of(self, script: str) -> str:
        """`$(...)`: known for the few programs that scripts find their own folder with."""
        walk = Walk(self._state.fork())
        walk._depth = self._depth + 5  # each `$(` takes that much more of Python's own stack
        try:
            walk.script(script)
        except ShellError:
            self._state.run.spend()  # this raises again if the effort is spent
            walk.calls.clear()
        if len(walk.calls) == 1 and walk.calls[0].is_certain:
            call = walk.calls[0]
            if call.words == ("cat",) and call.stdin is not None:
                return call.stdin.rstrip("\n")
            output = builtins.output_of(call.words, call.scope)
            if output is not None:
                return output
        name = re.search("nvidia-smi|device_count", script) or re.search(r"[A-Za-z][\w-]{0,30}", script)
        return f"$({name[0] if name else '...'})"

    def _simple(self, node: Simple) -> Status:
        assigned = builtins.leading_assignments(node.words)
        words = node.words[len(assigned) :]
        if not words:
            for assignment in assigned:
                builtins.assign(assignment, self._state, self._expander())
            return None
        match words[0]:
            case (Letters("((", False), Arithmetic(expression)):
                number = self._expander().calculate(self._expander().text(expression))
                return None if "$" in number else number != "0"
            case (Letters("[[", False),):
                return holds([self._expander(unset_is_empty=True).text(word) for word in words[1:]], True)
            case (Letters("[" | "test" as name, False),):
                operands = self._expander(unset_is_empty=True).fields(words[1:])
                return holds(operands[:-1] if name == "[" else operands, False)
            case (Letters("export" | "declare" | "typeset" | "local" | "readonly" as name, False),):
                shadowed = self._locals[-1] if name == "local" and self._locals else {}
                builtins.declare(name, words[1:], self._state, self._expander(), shadowed)
                return None
        fields = self._expander().fields(words)
        state = self._state.fork() if assigned else self._state
        for assignment in assigned:
            builtins.assign(assignment, state, Expander(state, self._output_of), export=True)
        return self._run(fields, node, state) if fields else None

    def _run(self, fields: tuple[str, ...], node: Simple, state: State) -> Status:
        """`state` has the variables that were put before this one command."""
        name, *operands = fields
        if name in self._functions or name in ("source", ".", "eval"):
            outer, self._state = self._state, state
            try:
                return self._enter(name, operands, node.place)
            finally:
                self._state = outer
        if name in ("break", "continue"):
            self._jumps += 1
        if name in ("true", ":", "false"):
            return name != "false"
        stdin = self._expander().text(node.document.body) if node.document else None
        if name == "read" and stdin is not None and builtins.read_document(operands, stdin, self._state):
            return None
        if builtins.change(name, operands, self._state):
            return None
        if stdin is not None and (path := self._file_written(fields, node)):
            self._state.scope = self._state.scope.holding(path, stdin)
        state.run.spend(len(state.exported) + len(state.scope.inherited))
        self.calls.append(ShellCall(fields, state.environment(), node.place, self._is_certain, stdin))
        builtins.note_effects(fields, node.writes_file, self._state)
        return None

    def _file_written(self, fields: tuple[str, ...], node: Simple) -> str | None:
        """Return the file that `cat > FILE` or `tee FILE` copies its input to."""
        if fields == ("cat",) and node.output:
            return self._expander().text(node.output)
        return fields[1] if fields[0] == "tee" and len(fields) == 2 else None

    def _enter(self, name: str, operands: list[str], place: Place) -> Status:
        if name in self._functions:
            self._call(self._functions[name], operands)
            return None
        if name != "eval":
            self._source(operands[0] if operands else "")
            return None
        if operands and operands[0].startswith("$"):
            self._state.miss("eval")
            self._state.scope = self._state.scope._replace(python_wrapper="eval")
            return None
        first = len(self.calls)
        status = self.script(" ".join(operands))
        self.calls[first:] = [
            call._replace(place=Place(place.line, place.offset + call.place.offset)) for call in self.calls[first:]
        ]
        return status

    def _call(self, function: Node, operands: list[str]) -> None:
        state, arguments = self._state, self._state.arguments
        state.arguments = None if any(word in ("$@", "$*") for word in operands) else tuple(operands)
        self._locals.append({})
        self._body(function.body if isinstance(function, Compound) else (function,), ends=("return",))
        state.values |= self._locals.pop()
        state.arguments = arguments

    def _source(self, path: str) -> None:
        state = self._state
        if builtins.activate(path, state):
            return
        try:
            place, text = state.scope.read(path)
        except InputError:
            state.miss(f"source {os.path.basename(path)}")
            state.scope = state.scope._replace(python_wrapper=f"source {os.path.basename(path)}")
            return
        if place in self._sourced:
            return
        self._sourced.append(place)
        name = state.get("BASH_SOURCE")
        state.set("BASH_SOURCE", place)
        try:
            self.script(text)
        except ShellError:
            state.run.spend()
            state.miss(f"source {os.path.basename(path)}")
        state.set("BASH_SOURCE", name)
        self._sourced.pop()


def _is_test(node: Node) -> bool:
    if not isinstance(node, Simple):
        return isinstance(node, Pipeline)
    return bool(node.words) and literal(node.words[0]) in ("[", "[[", "((", "test", "grep", "command", "which", "type")
