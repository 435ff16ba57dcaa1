"""Following a script's statements."""

import ast
import os
from collections.abc import Sequence

from preflight.job.script.evaluation import operators, unseen
from preflight.job.script.evaluation.functions import Functions
from preflight.job.script.evaluation.names import Frame, Imported, LocalClass
from preflight.job.script.evaluation.state import CallArguments, OutOfSteps
from preflight.job.script.evaluation.trace import ScriptTrace
from preflight.job.script.evaluation.values import (
    CERTAIN,
    LIKELY,
    POSSIBLE,
    UNKNOWN,
    UNLIKELY,
    Certainty,
    External,
    Instance,
    Items,
    Table,
    Value,
    blur,
    chance,
    computed,
    opposite,
)
from preflight.job.script.start import ScriptStart

MAX_TURNS = 64

Branch = tuple[Certainty | None, list[ast.stmt]]  # with the chance that it is taken


def trace_script(tree: ast.Module, file: str, start: ScriptStart) -> ScriptTrace:
    """Follow a script, as far as that goes."""
    statements = Statements(file, start)
    try:
        for node in tree.body:
            statements.script_line = node.lineno
            statements.run([node])
    except (OutOfSteps, RecursionError):
        statements.note_unseen()
    statements.trace.has_local_modules = bool(statements.imported_files())
    return statements.trace


class Statements(Functions):
    """`visit` follows a statement."""

    def run(self, body: list[ast.stmt]) -> None:
        for node in body:
            if self.reach is None:
                return
            self.spend()
            self.line = node.lineno
            self.visit(node)

    def visit_Expr(self, node: ast.Expr) -> None:
        self.value_of(node.value)

    # Names

    def assign(self, target: ast.expr, value: Value) -> None:
        _name_calls(value, getattr(target, "id", None) or getattr(target, "attr", ""))
        match target:
            case ast.Name(name):
                self._bind(name, value)
            case ast.Tuple(parts) | ast.List(parts):
                self._unpack(parts, value)
            case ast.Attribute(holder, name):
                self._set_attribute(self.value_of(holder), name, value)
            case ast.Subscript(holder, key):
                self._set_item(self.value_of(holder), self.value_of(key), value)
            case ast.Starred(inner):
                self.assign(inner, UNKNOWN)

    def _bind(self, name: str, value: Value) -> None:
        frame = self.frame
        if name in frame.shared:
            frame = (frame.outer and frame.outer.holder_of(name)) or frame.module
        frame.names.set(name, value, self.write_certainty)

    def _unpack(self, targets: Sequence[ast.expr], value: Value) -> None:
        is_exact = isinstance(value.held, Items) and len(value.held.values) == len(targets)
        if not is_exact:
            blur(value)
        for index, target in enumerate(targets):
            self.assign(target, operators.item_of(value, Value(index)) if is_exact else UNKNOWN)

    def _set_attribute(self, holder: Value, name: str, value: Value) -> None:
        held = holder.held
        if isinstance(held, Instance | LocalClass):
            table = self.attribute(holder, "__dict__") if isinstance(held, Instance) else Value(held.attributes)
            self._set_item(table, Value(name), value)
            return
        blur(value, holder)
        if isinstance(held, External) and held.call:  # `training_args.bf16 = True`
            held.call.keywords = {**held.call.keywords, name: value.at_most(LIKELY)}
        elif held == External("sys") and name == "argv":
            self.argv.blur()
        elif isinstance(held, External) and not value.is_constant:  # `torch.load = ...`, unlike a mere switch
            self.note_unseen()

    def _set_item(self, holder: Value, key: Value, value: Value | None) -> None:
        if isinstance(holder.held, Table):
            self.set_entry(holder, key, value)
        else:
            blur(holder, value or UNKNOWN)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.value_of(node.value)
        for target in node.targets:
            self.assign(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.value_of(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        old = self.value_of(node.target)
        new = operators.binary(node.op, old, self.value_of(node.value))
        blur(old)  # a list changes in place
        self.assign(node.target, new)

    def visit_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                self._set_item(self.value_of(target.value), self.value_of(target.slice), None)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> None:
        self.frame.shared.update(node.names)

    visit_Nonlocal = visit_Global

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            package = alias.name.partition(".")[0]
            self.imports.add(Imported(alias.name))
            self._import(Imported(alias.name), ())
            self._bind(alias.asname or package, Value(Imported(alias.name if alias.asname else package)))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        folder = os.path.join(os.path.dirname(self.frame.file), *[".."] * (node.level - 1)) if node.level else None
        module = Imported(node.module or "", folder)
        self._import(module, tuple(alias.name for alias in node.names if alias.name != "*"))
        self.imports.update((module, *(module.child(alias.name) for alias in node.names)))
        for alias in node.names:
            if alias.name == "*":
                self.frame.module.star_imports.insert(0, module)
            else:
                self._bind(alias.asname or alias.name, Value(module.child(alias.name)))

    def _import(self, module: Imported, names: tuple[str, ...]) -> None:
        """A local module is followed only once one of its names is used, so what its import does is unseen too."""
        package, dot, _ = module.name.partition(".")
        call = self.record(f"import {package}", CallArguments())
        if module.folder is None and not dot:
            call.written = names
        if module.folder is not None or not unseen.is_plain_library(package):
            self.note_unseen(is_import=True)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        self._bind(node.name, self.function_of(node))

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> None:
        self._bind(node.name, UNKNOWN)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        bases, frame = tuple(map(self.value_of, node.bases)), Frame(self.frame.file, outer=self.frame)
        with self.changed(frame=frame, reach=self.reach):
            self.run(node.body)
        attributes, frame.names = frame.names, Table()  # a method does not see the names of its class
        is_dataclass = any("dataclass" in ast.unparse(decorator) for decorator in node.decorator_list)
        if node.keywords or len(node.decorator_list) > is_dataclass or any(map(_watches_subclasses, bases)):
            self.note_unseen()  # a metaclass, a decorator or a hook may register the class
        self._bind(node.name, Value(LocalClass(node, attributes, bases, is_dataclass)))

    # Branches

    def visit_If(self, node: ast.If) -> None:
        taken = chance(self.value_of(node.test))
        if taken not in (None, CERTAIN) and not self.is_caught:
            if isinstance(node.body[-1], ast.Raise) and not _exits(node.body[-1]):
                taken = None  # the script dies there, so whatever follows has taken the other branch
                self._insist(node.test.operand if isinstance(node.test, ast.UnaryOp) else None)
            elif node.orelse and isinstance(node.orelse[-1], ast.Raise) and taken == LIKELY:
                taken = CERTAIN
        self._branch((taken, node.body), (opposite(taken), node.orelse))

    def visit_Assert(self, node: ast.Assert) -> None:
        self.value_of(node.test)
        self._insist(node.test)

    def _insist(self, test: ast.expr | None) -> None:
        """Record that the script dies unless the call that was just made returns true."""
        if isinstance(test, ast.Call) and self.trace.calls and self.trace.calls[-1].place.line == test.lineno:
            self.record(f"assert {self.trace.calls[-1].name}", CallArguments())

    def _branch(self, *branches: Branch) -> None:
        """Follow each in turn. What one writes is uncertain, so the next is not misled by it."""
        before, jumps = self.reach or UNLIKELY, self.frame.jumps
        ends = []
        for taken, body in branches:
            if taken is not None:
                self.reach = min(before, taken)
                self.run(body)
                ends += [] if self.reach is None else [self.reach]
        if not ends:
            self.reach = None
        elif self.frame.jumps == jumps:
            self.reach = before
        else:
            self.reach = min(before, LIKELY) if max(ends) == POSSIBLE else max(ends)

    def visit_Match(self, node: ast.Match) -> None:
        self.value_of(node.subject)
        for part in (part for case in node.cases for part in ast.walk(case.pattern)):
            if name := getattr(part, "name", None):
                self._bind(name, UNKNOWN)
        self._branch(*((POSSIBLE, case.body) for case in node.cases), (POSSIBLE, []))

    def visit_Return(self, node: ast.Return) -> None:
        value = self.value_of(node.value)
        if self.reach is not None:
            self.frame.returned.append((value, self.reach))
        self.visit_Break(node)

    def visit_Break(self, node: ast.stmt) -> None:
        self.frame.jumps += 1
        self.reach = None

    visit_Continue = visit_Break

    def visit_Raise(self, node: ast.Raise) -> None:
        self.may_have_exited |= _exits(node)
        if self.is_caught:
            self.frame.jumps += 1
        self.reach = None

    def visit_With(self, node: ast.With) -> None:
        is_caught = self.is_caught
        for item in node.items:
            value = self.value_of(item.context_expr)
            is_caught |= isinstance(value.held, External) and value.held.name == "contextlib.suppress()"
            if item.optional_vars:
                self.assign(item.optional_vars, UNKNOWN)
        with self.changed(is_caught=is_caught):
            self.run(node.body)

    def visit_Try(self, node: ast.Try) -> None:
        """Where an error is caught, any line of the body may be the last, so what it writes is only likely."""
        before, catches = self.reach or UNLIKELY, any(map(_goes_on, node.handlers))
        with self.changed(is_caught=self.is_caught or catches, writes_are_unsure=self.writes_are_unsure or catches):
            self.run(node.body)
            self.run(node.orelse)
        after = self.reach
        for handler in filter(_goes_on, node.handlers):
            self.reach = UNLIKELY if after is not None else min(before, LIKELY)
            self.run(handler.body)
        if catches and after is None:
            after = self.reach
        self.reach = before
        self.run(node.finalbody)
        self.reach = None if self.reach is None else after

    # Loops

    def visit_For(self, node: ast.For) -> None:
        iterable = self.value_of(node.iter)
        held = iterable.held
        if isinstance(held, External):
            self.record("iter", CallArguments((iterable,)))
        is_listed = isinstance(held, Items) and len(held.values) <= MAX_TURNS
        for item in list(held.values) if is_listed else ():
            self._turn(node, item.at_most(LIKELY if held.is_open else iterable.certainty))
        if not is_listed or held.is_open or iterable.certainty < CERTAIN:
            blur(iterable)
            with self.changed(writes_are_unsure=True):
                self._turn(node, UNKNOWN, CERTAIN if _has_items(iterable) else LIKELY)
        self._branch((LIKELY, node.orelse), (UNLIKELY, []))

    def visit_While(self, node: ast.While) -> None:
        taken = chance(self.value_of(node.test))
        if taken is not None:
            with self.changed(writes_are_unsure=True):
                self._turn(node, UNKNOWN, max(taken, LIKELY))

    def _turn(self, node: ast.For | ast.While, item: Value, taken: Certainty = CERTAIN) -> None:
        """Follow one turn. After a jump, later lines and turns may not run."""
        before, returns, jumps = self.reach, len(self.frame.returned), self.frame.jumps
        if before is None:
            return
        self.reach = min(before, taken)
        if isinstance(node, ast.For):
            self.assign(node.target, item)
        self.run(node.body)
        has_returned = len(self.frame.returned) > returns
        leaves_turns = self.frame.jumps > jumps and not item.is_unknown
        self.reach = min(before, LIKELY) if has_returned or leaves_turns else before
        if not has_returned:
            self.frame.jumps = jumps


def _watches_subclasses(base: Value) -> bool:
    return isinstance(base.held, LocalClass) and base.held.lookup("__init_subclass__") is not None


def _has_items(iterable: Value) -> bool:
    """Say whether a loop surely has a turn: it is over a loader, or over a range that we know."""
    held = iterable.held
    if not isinstance(held, External) or held.call is None or iterable.certainty < CERTAIN:
        return False
    if held.name == "range()":
        return chance(computed(lambda *bounds: bool(range(*bounds)), *held.call.positional)) == CERTAIN
    return held.name.endswith("DataLoader()")


def _exits(node: ast.Raise) -> bool:
    return node.exc is not None and "SystemExit" in ast.unparse(node.exc)[:20]


def _goes_on(handler: ast.ExceptHandler) -> bool:
    """Say whether the script survives an error that this handler catches."""
    is_interrupt = isinstance(handler.type, ast.Name) and handler.type.id == "KeyboardInterrupt"
    return not is_interrupt and not isinstance(handler.body[-1], ast.Raise)


def _name_calls(value: Value, name: str) -> None:
    """Tell the call that made a value its name, also through a chain such as `.to(device).eval()`."""
    while isinstance(value.held, External) and (call := value.held.call) and not call.target:
        call.target = name
        if call.last_name not in ("to", "cuda", "eval", "half", "bfloat16", "float", "requires_grad_"):
            return
        value = call.receiver
