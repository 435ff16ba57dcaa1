"""Reading a function's source for what its conditions compare, and working that out from a frame's variables.

Only names, attributes, items and arithmetic are worked out, so nothing of the script's is called but its properties.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import dis
import linecache
import math
import operator
import textwrap
from collections import deque
from functools import lru_cache
from types import CodeType
from typing import Any, Callable, Iterator, Mapping, NamedTuple

MOST_CHOICES = 8  # of `step in (...)`

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
}
_HARMLESS_CALLS = ("len", "int", "float", "abs", "min", "max", "round")
_KEEPING_METHODS = ("append", "appendleft", "extend", "add", "insert")
_CLOCKS = ("time", "monotonic", "perf_counter", "now")


class Mark(NamedTuple):
    """A condition at one moment. It turns where `value` passes 0 or, if it has a period, any multiple of that."""

    value: float
    period: float | None
    line: int


class Store(NamedTuple):
    """Something to which a line adds: a container, a tensor that is joined, or a running total."""

    line: int
    target: ast.expr


class Source(NamedTuple):
    """What one function's source tests and keeps."""

    comparisons: list[tuple[ast.expr, ast.expr]]  # both sides
    memberships: list[tuple[ast.expr, ast.expr]]  # the item and the collection
    remainders: list[tuple[ast.expr, ast.expr, ast.expr]]  # `a % b == c`
    stores: list[Store]
    clock_lines: list[int]  # conditions on the time of day
    open_loops: list[ast.While | ast.For]  # those that only a `break` or the like can end


@lru_cache(maxsize=None)
def source_of(code: CodeType) -> Source:
    """Return what this code tests and keeps, which is nothing if its source cannot be found."""
    source = Source([], [], [], [], [], [])
    for node in _nodes(code):
        _read_condition(node, source)
        _read_statement(node, source)
    return source


def _nodes(code: CodeType) -> Iterator[ast.AST]:
    """Yield the nodes of the code's own body, without those of the functions and classes inside it."""
    tree = _parse(code)
    if tree is None:
        return
    pending: deque[ast.AST] = deque(tree.body)
    while pending:
        node = pending.popleft()
        if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.Assert)):
            yield node
            pending.extend(ast.iter_child_nodes(node))


def _parse(code: CodeType) -> Any:
    """Parse no more than the function's lines, as a framework's file takes a tenth of a second."""
    lines = linecache.getlines(code.co_filename)
    if code.co_name.startswith("<") and code.co_name != "<module>":
        return None
    first = code.co_firstlineno
    last = max((line for _, line in dis.findlinestarts(code) if line), default=first)
    indent = len(lines[first - 1]) - len(lines[first - 1].lstrip()) if first <= len(lines) else 0
    while last < len(lines) and not lines[last][: indent + 1].strip():  # the end of a statement of several lines
        last += 1
    try:
        if code.co_name == "<module>":
            return ast.parse("".join(lines))
        tree = ast.parse("if 1:\n" + textwrap.indent("".join(lines[first - 1 : last]), " "))
        function = tree.body[0].body[0]  # type: ignore[attr-defined]
    except (SyntaxError, ValueError, IndexError):
        return None
    return ast.increment_lineno(function, first - 2) if isinstance(function, ast.FunctionDef) else None


def _read_condition(node: ast.AST, source: Source) -> None:
    if isinstance(node, ast.Compare):
        _read_comparison(node, source)
    elif isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Mod, ast.FloorDiv)):
        if not any(left is node.left for left, _, _ in source.remainders):
            source.remainders.append((node.left, node.right, ast.Constant(0)))
    elif isinstance(node, ast.Call) and _called(node) in ("min", "max") and len(node.args) == 2:
        source.comparisons.append((node.args[0], node.args[1]))
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):  # `queue[-100:]` bounds a queue
        for bound in filter(None, (node.slice.lower, node.slice.upper)):
            source.comparisons.append((_call("len", node.value), _call("abs", bound)))


def _read_comparison(node: ast.Compare, source: Source) -> None:
    if any(isinstance(part, ast.Call) and _called(part) in _CLOCKS for part in ast.walk(node)):
        source.clock_lines.append(node.lineno)
    for left, test, right in zip([node.left, *node.comparators], node.ops, node.comparators):
        if isinstance(test, (ast.In, ast.NotIn)):
            source.memberships.append((left, right))
        elif isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mod):
            source.remainders.append((left.left, left.right, right))
        elif not isinstance(test, (ast.Is, ast.IsNot)):
            source.comparisons.append((left, right))


def _read_statement(node: ast.AST, source: Source) -> None:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _KEEPING_METHODS:
        source.stores.append(Store(node.lineno, node.func.value))
    elif isinstance(node, ast.AugAssign):
        source.stores.append(Store(node.lineno, node.target))
    elif isinstance(node, ast.Assign):
        target = node.targets[0]
        if isinstance(target, ast.Subscript):
            source.stores.append(Store(node.lineno, target.value))
        elif _last_name(target) in map(_last_name, ast.walk(node.value)):
            source.stores.append(Store(node.lineno, target))
    elif isinstance(node, (ast.While, ast.For)) and _is_open(node):
        source.open_loops.append(node)


def is_in_endless_loop(source: Source, line: int, names: Mapping[str, Any]) -> bool:
    """Say whether nothing can end a loop around this line, with these variables."""
    loops = [loop for loop in source.open_loops if loop.lineno <= line <= (loop.end_lineno or loop.lineno)]
    return any(not _may_leave(loop, names) for loop in loops)


def _may_leave(node: ast.AST, names: Mapping[str, Any]) -> bool:
    if isinstance(node, ast.If) and _has_no_limit(node.test, names):
        return any(_may_leave(part, names) for part in node.orelse)
    return _leaves(node) or any(_may_leave(part, names) for part in ast.iter_child_nodes(node))


def _has_no_limit(test: ast.expr, names: Mapping[str, Any]) -> bool:
    """Say whether a test such as `limit is not None and step >= limit` is switched off by None, 0 or -1."""
    if not (isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)):
        return False
    for part in test.values:
        if isinstance(part, ast.Compare) and isinstance(part.ops[0], (ast.Gt, ast.GtE)):
            limit = part.comparators[0]
            if isinstance(limit, (ast.Name, ast.Attribute)):
                with contextlib.suppress(Exception):
                    return _evaluate(limit, names) in (None, 0, -1)
    return False


def _is_open(loop: ast.While | ast.For) -> bool:
    if isinstance(loop, ast.While):
        return isinstance(loop.test, ast.Constant)
    calls = {_called(node) for node in ast.walk(loop.iter) if isinstance(node, ast.Call)}
    return bool(calls & {"count", "cycle"}) and not calls & {"islice", "zip", "range"}


def _leaves(node: ast.AST) -> bool:
    return isinstance(node, (ast.Break, ast.Return)) or (isinstance(node, ast.Call) and _called(node) == "exit")


def _last_name(node: ast.AST) -> object:
    return getattr(node, "id", None) or getattr(node, "attr", node)


def _called(call: ast.Call) -> object:
    return _last_name(call.func)


def _call(name: str, argument: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(name), [argument], []), argument)


def marks(source: Source, names: Mapping[str, Any]) -> Iterator[tuple[str, Mark]]:
    """Yield each condition that can be worked out from these variables, under a name of its own."""
    for number, (left, right) in enumerate(source.comparisons):
        if (sides := _numbers(names, left, right)) is not None:
            yield f"compare{number}", Mark(sides[0] - sides[1], None, left.lineno)
    for number, (left, right, remainder) in enumerate(source.remainders):
        if (parts := _numbers(names, left, right, remainder)) is not None and parts[1] > 1:
            yield f"every{number}", Mark(parts[0] - parts[2], parts[1], left.lineno)
    for number, (item, collection) in enumerate(source.memberships):
        if (value := _numbers(names, item)) is not None:
            for choice in _choices(value_of(collection, names)):
                yield f"in{number}:{choice}", Mark(value[0] - choice, None, item.lineno)


def _choices(collection: Any) -> list[int]:
    if isinstance(collection, range):
        return [collection.start, collection.stop]
    if isinstance(collection, (list, tuple, set, frozenset, dict)) and len(collection) <= MOST_CHOICES:
        return [choice for choice in collection if type(choice) is int]
    return []


def _numbers(names: Mapping[str, Any], *nodes: ast.expr) -> list[float] | None:
    values = []
    for node in nodes:
        value = value_of(node, names)
        if not _is_number(value):
            return None
        values.append(value)
    return values


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and abs(value) < 1e18)


def value_of(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """Return an expression's value, or None if working it out could change something or fails."""
    try:
        return _evaluate(node, names)
    except Exception:  # a name without a value yet, or a property that is not ready
        return None


def _evaluate(node: ast.expr, names: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return names[node.id]
    if isinstance(node, ast.Attribute):
        owner = _evaluate(node.value, names)
        return None if hasattr(type(owner), "__torch_function__") else getattr(owner, node.attr)
    if isinstance(node, (ast.Tuple, ast.List, ast.Set)):
        return [_evaluate(item, names) for item in node.elts]
    if isinstance(node, ast.Subscript):
        return _item(_evaluate(node.value, names), _evaluate(node.slice, names))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in _HARMLESS_CALLS:
        return _call_builtin(node.func.id, [_evaluate(argument, names) for argument in node.args])
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        value = _evaluate(node.operand, names)
        return -value if _is_number(value) else None
    if isinstance(node, ast.BinOp):
        left, right = _evaluate(node.left, names), _evaluate(node.right, names)
        return _ARITHMETIC[type(node.op)](left, right) if _is_number(left) and _is_number(right) else None
    return None


def _item(collection: Any, key: Any) -> Any:
    if isinstance(collection, (list, tuple)):
        return collection[key]
    if isinstance(collection, Mapping) and isinstance(key, (str, int)) and key in collection:
        return collection[key]
    return None


def _call_builtin(name: str, arguments: list[Any]) -> Any:
    if name == "len":
        return None if hasattr(type(arguments[0]), "__torch_function__") else len(arguments[0])
    return getattr(builtins, name)(*arguments) if all(map(_is_number, arguments)) else None
