"""A script's calls in the order that they would run, with imported names spelt in full."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from preflight.job.script.source import is_main_guard

MAX_NODES = 200_000

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Step(NamedTuple):
    node: ast.Call | ast.Import | ast.ImportFrom
    name: str  # `torch.cuda.init`; `.cuda` for a method of a value that we do not know; `import tinycudann`
    is_certain: bool  # under no condition


class Flow:
    def __init__(self, tree: ast.Module) -> None:
        self.functions: dict[str, Function] = {}
        self._imported: dict[str, str] = {}
        self._assigned: dict[str, list[ast.expr]] = {}
        for node in ast.walk(tree):
            match node:
                case ast.Import(names):
                    self._imported |= {alias.asname: alias.name for alias in names if alias.asname}
                case ast.ImportFrom(str(module), names):
                    self._imported |= {alias.asname or alias.name: f"{module}.{alias.name}" for alias in names}
                case ast.Assign([ast.Name(name)], value):
                    self._assigned.setdefault(name, []).append(value)
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    self.functions.setdefault(node.name, node)

    def value(self, node: ast.expr | None) -> ast.expr | None:
        """What a name stands for, if it is assigned just once."""
        values = self._assigned.get(node.id, []) if isinstance(node, ast.Name) else []
        return values[0] if len(values) == 1 else node

    def constant(self, node: ast.expr | None) -> object:
        node = self.value(node)
        return node.value if isinstance(node, ast.Constant) else None

    def name(self, node: ast.expr) -> str:
        parts = []
        while isinstance(node, ast.Attribute):
            parts.append(node.attr)
            node = node.value
        first = self._imported.get(node.id, node.id) if isinstance(node, ast.Name) else ""
        return ".".join([first, *reversed(parts)])

    def steps(self, body: list[ast.stmt]) -> Iterator[Step]:
        """A call of one of the script's own functions is followed, the first time."""
        entered: set[str] = set()
        waiting: list[tuple[ast.AST, bool, bool]] = [(node, True, False) for node in reversed(body)]
        for _ in range(MAX_NODES):
            if not waiting:
                return
            node, is_certain, has_arguments = waiting.pop()
            inner: list[tuple[ast.AST, bool]] = []
            if isinstance(node, ast.Call) and has_arguments:
                name = self.name(node.func)
                yield Step(node, name, is_certain)
                if name in self.functions and name not in entered:
                    entered.add(name)
                    inner = [(child, is_certain) for child in self.functions[name].body]
            elif isinstance(node, ast.Import | ast.ImportFrom):
                module = node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
                yield Step(node, f"import {(module or '').partition('.')[0]}", is_certain)
            else:
                waiting += [(node, is_certain, True)] if isinstance(node, ast.Call) else []
                inner = [(child, is_certain and always) for child, always in _children(node)]
            waiting += [(child, certain, False) for child, certain in reversed(inner)]


def _children(node: ast.AST) -> list[tuple[ast.AST, bool]]:
    """What runs when a node does, and whether it always does."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
            return []
        case ast.If(test, body, _) if is_main_guard(test):
            return [(child, True) for child in body]
        case ast.If(first) | ast.IfExp(first) | ast.While(first) | ast.Match(first) | ast.BoolOp(_, [first, *_]):
            return [(child, child is first) for child in ast.iter_child_nodes(node)]
    return [(child, not isinstance(child, ast.ExceptHandler)) for child in ast.iter_child_nodes(node)]


def argument(call: ast.Call, keyword: str, position: int | None = None) -> ast.expr | None:
    named = next((entry.value for entry in call.keywords if entry.arg == keyword), None)
    return named or (call.args[position] if position is not None and position < len(call.args) else None)
