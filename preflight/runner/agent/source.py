"""Reads the source of the running code, to tell what becomes of a number, and whether an error would be caught."""

from __future__ import annotations

import ast
import linecache
import re
from functools import lru_cache
from types import CodeType, FrameType
from typing import Iterator, NamedTuple

from . import frames, heap

_READS = ("item", "tolist", "numpy", "cpu", "int", "float")
_KEEP_A_NUMBER = (*_READS, "max", "min", "sum", "abs", "round", "ceil", "floor")
_FACTORIES = ("zeros", "ones", "empty", "rand", "randn", "arange", "randperm", "eye")  # each argument is a size
_SIZED_METHODS = ("new_zeros", "new_ones", "new_empty", "repeat", "expand", "tile")
_OUT_OF_MEMORY = re.compile(r"OutOfMemory|out of memory|(\b|_)oom(\b|_)|should_reduce_batch_size", re.IGNORECASE)
_WIDE_ERRORS = re.compile(r"Exception|RuntimeError|OutOfMemory|oom", re.IGNORECASE)


class Use(NamedTuple):
    """What the code does with a number. With none of these, it is only logged or added up."""

    allocates: bool = False  # it is the size of a new tensor
    cuts: bool = False  # it ends a slice that starts at the beginning
    branches: bool = False
    is_returned: bool = False

    @property
    def decides(self) -> bool:
        """Whether another number may make the script do something else."""
        return self.allocates or self.cuts or self.branches


def use_of_number(is_integer: bool) -> Use:
    """Say what becomes of the number that the running line reads, in its function and in those that it returns to."""
    found, callee = Use(), None
    for frame in frames.running_frames():
        if callee is None and frames.is_machinery(frame.f_code.co_filename):
            continue
        use = _use_at(frame.f_code, frame.f_lineno, callee, is_integer)
        found = Use(found.allocates or use.allocates, found.cuts or use.cuts, found.branches or use.branches)
        if not use.is_returned:
            break
        callee = frame.f_code.co_name
    return found


@lru_cache(maxsize=None)
def _use_at(code: CodeType, line: int, callee: str | None, is_integer: bool) -> Use:
    scope = _scope_at(code.co_filename, line)
    if scope is None:
        return Use(branches=True)
    nodes = list(_own_nodes(scope))
    here = [node for node in nodes if isinstance(node, ast.expr) and spans(node, line)]
    names = (callee,) if callee else _READS
    reads: list[ast.AST] = [node for node in here if isinstance(node, ast.Call) and _called(node) in names]
    number = _Number(reads, nodes)
    if not reads and not callee and is_integer:  # torch has read a tensor that this line gave it for a number
        number = _Number([node for node in here if isinstance(node, (ast.Name, ast.Call))], [])
    return Use(
        allocates=any(number.is_in(size) for node in nodes for size in _sizes(node)),
        cuts=any(number.is_in(node.upper) for node in nodes if isinstance(node, ast.Slice) and not node.lower),
        branches=any(number.is_in(node.test) for node in nodes if isinstance(node, (ast.If, ast.IfExp, ast.While))),
        is_returned=any(number.is_in(node.value) for node in nodes if isinstance(node, ast.Return)),
    )


class _Number:
    """The expressions of one function that a number gets into, by arithmetic and by assignment."""

    def __init__(self, reads: list[ast.AST], nodes: list[ast.AST]) -> None:
        self._reads = reads
        self._variables: set[str | None] = set()
        for _ in range(2):  # in a loop, a later line feeds an earlier one
            for node in nodes:
                if isinstance(node, ast.Assign) and self.is_in(node.value):
                    self._variables.update(map(_variable, node.targets))
                elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and self.is_in(node.value):
                    self._variables.add(_variable(node.target))
                self._variables.discard(None)

    def is_in(self, node: ast.AST | None) -> bool:
        if node is None:
            return False
        if node in self._reads or _variable(node) in self._variables:
            return True
        if isinstance(node, ast.Call):
            operands = (*node.args, getattr(node.func, "value", None))
            return _called(node) in _KEEP_A_NUMBER and any(map(self.is_in, operands))
        if isinstance(node, ast.Subscript):
            return self.is_in(node.value)
        is_arithmetic = isinstance(node, (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Tuple, ast.List))
        return is_arithmetic and any(map(self.is_in, ast.iter_child_nodes(node)))


def _variable(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        owner = _variable(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _sizes(node: ast.AST) -> list[ast.expr]:
    """Return the arguments that set the size of a new tensor, if this is a call that makes one."""
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return []
    name, owner = node.func.attr, _variable(node.func.value)
    named = [keyword.value for keyword in node.keywords if keyword.arg == "size"]
    if (owner == "torch" and name in _FACTORIES) or (name in _SIZED_METHODS and owner not in ("np", "numpy")):
        return node.args + named
    if (owner == "torch" and name == "full") or name == "new_full":
        return node.args[:1] + named
    return node.args[1:2] + named if name in ("pad", "interpolate") and owner not in ("np", "numpy") else []


def catches_out_of_memory() -> bool:
    """Whether the running code would go on after running out of memory, as a batch-size finder does."""
    return any(_speaks_of_it(frame.f_code) and _may_go_on(frame) for frame in frames.running_frames())


def _speaks_of_it(code: CodeType) -> bool:
    if frames.is_ours(code.co_filename):
        return False
    words = (*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str)))
    return any(_OUT_OF_MEMORY.search(word) for word in words if len(word) < 100)  # longer ones are documentation


def _may_go_on(frame: FrameType) -> bool:
    line = frame.f_lineno
    scope = _scope_at(frame.f_code.co_filename, line)
    if scope is None:
        return True
    for node in _own_nodes(scope):
        if not isinstance(node, (ast.With, ast.Try)) or not any(spans(statement, line) for statement in node.body):
            continue
        if isinstance(node, ast.With) and any(_OUT_OF_MEMORY.search(ast.dump(item)) for item in node.items):
            return True
        for handler in getattr(node, "handlers", ()):
            if (not handler.type or _WIDE_ERRORS.search(ast.dump(handler.type))) and not _always_ends(handler.body):
                return True
    return False


def _always_ends(statements: list[ast.stmt]) -> bool:
    """Whether every way through these statements raises or exits."""
    for statement in statements:
        if isinstance(statement, ast.Raise):
            return True
        if isinstance(statement, ast.If) and _always_ends(statement.body) and _always_ends(statement.orelse):
            return True
        value = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(value, ast.Call) and _called(value) in ("exit", "_exit", "quit"):
            return True
        if any(isinstance(node, (ast.Return, ast.Continue, ast.Break)) for node in ast.walk(statement)):
            return False
    return False


@lru_cache(maxsize=1)
def _parsed(path: str) -> ast.AST | None:
    try:
        with heap.without_collections():
            tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return None
    return tree if tree.body else None


def _scope_at(path: str, line: int) -> ast.AST | None:
    """Return the innermost function, or the module, that has this line. None if the source cannot be read."""
    scope = _parsed(path)
    if scope is None:
        return None
    while inner := [node for node in _own_nodes(scope) if _is_function(node) and spans(node, line)]:
        scope = inner[0]
    return scope


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes in the order of the source, without those inside other functions."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not _is_function(node):
            yield from _own_nodes(node)


def _is_function(node: ast.AST) -> bool:
    return isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))


def spans(node: ast.AST, line: int) -> bool:
    """Say whether this line is one of the node's."""
    return bool(getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", 0))
