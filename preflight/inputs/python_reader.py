"""Configs written in Python, as plain values. The file is parsed, and nothing in it is run.

What only running it could tell becomes `???`, as in OmegaConf.
"""

import ast
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from preflight.inputs.scalars import LARGEST
from preflight.inputs.yaml_reader import MAX_VALUES, Malformed

MISSING = "???"
BASES = "_base_"  # mmengine's name for the files that a config inherits from
MAX_TEXT_LENGTH = 4096  # of a string that the file puts together
MAX_EXPONENT = 64

_MAPPINGS = ("dict", "ConfigDict", "EasyDict", "edict", "CN", "CfgNode", "Namespace", "SimpleNamespace", "OrderedDict")
_FACTORIES = ("get_config", "get_cfg", "get_default_config", "get_default_configs")
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}

Names = dict[str, Any]


def read_python(text: str) -> Names:
    """Return the names that the file assigns, its `get_config()` returns, or yacs' `_C` holds. Raises Malformed."""
    module = _parse(text)
    if any(map(_starts_work, module.body)):
        raise Malformed("it is a script; give its launch command after `--`, or use `preflight measure`")
    names: Names = {}
    returned = _Evaluator().run(module.body, names) or names.get("_C")
    return returned if isinstance(returned, dict) else names


def calculate(text: str) -> int | float | None:
    """Return the value of arithmetic on numbers, such as `4 * 8`, or None."""
    try:
        (statement,) = _parse(text.strip()).body
        value = _Evaluator().value(statement.value, {}) if isinstance(statement, ast.Expr) else None
    except (ValueError, RecursionError):
        return None
    return value if _is_number(value) else None


def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes in the user's strings
            return ast.parse(text)
    except SyntaxError as error:
        raise Malformed(f"line {error.lineno}: {error.msg}") from None
    except MemoryError:  # how the parser reports a full stack
        raise Malformed("nested too deeply") from None


def _starts_work(statement: ast.stmt) -> bool:
    """A `__main__` guard or a `while` loop."""
    if isinstance(statement, ast.If):
        return any(isinstance(node, ast.Name) and node.id == "__name__" for node in ast.walk(statement.test))
    return isinstance(statement, ast.While)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= LARGEST


def _last_name(node: ast.expr) -> str:
    """`AdamW` of `torch.optim.AdamW`, and of detectron2's `L(AdamW)`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Call(args=[wrapped]):
            return _last_name(wrapped)
    return ""


class _Evaluator:
    def __init__(self) -> None:
        self._imported: set[str] = set()
        self._steps = 0

    def run(self, statements: Iterable[ast.stmt], names: Names) -> Names | None:
        """Apply the statements to `names`. Returns the config where a function gives it."""
        returned = None
        for statement in statements:
            match statement:
                case ast.FunctionDef(name=name, body=body) if name in _FACTORIES:
                    returned = self.run(body, self._copy(names))
                case ast.Return(value=ast.expr() as node):
                    value = self.value(node, names)
                    return value if isinstance(value, dict) else None
                case ast.ClassDef(name=name, body=body):
                    names[name] = {}
                    self.run(body, names[name])
                case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                    self._imported.update(alias.asname or alias.name for alias in aliases)
                case ast.With(items=[ast.withitem(context_expr=ast.Call(func=ast.Name(id="read_base")))], body=body):
                    names[BASES] = [_file_of(line) for line in body if isinstance(line, ast.ImportFrom)]
                case _:
                    self._apply(statement, names)
        return returned

    def _apply(self, statement: ast.stmt, names: Names) -> None:
        match statement:
            case ast.Assign(targets=targets, value=node):
                for target in targets:
                    self._assign(target, self.value(node, names), names)
            case ast.AnnAssign(target=target, value=ast.expr() as node):
                self._assign(target, self.value(node, names), names)
            case ast.AugAssign(target=target, op=op, value=node):
                self._assign(target, self.value(ast.BinOp(target, op, node), names), names)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=target, attr="update" | "merge")) as call):
                self._section(target, names).update(self._arguments(call, names))
            case ast.If() | ast.For() | ast.Try() | ast.With():
                self._forget(statement, names)

    def _forget(self, block: ast.stmt, names: Names) -> None:
        """We cannot tell which branch runs, so whatever the block assigns is unknown."""
        for node in ast.walk(block):
            if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
                self._assign(node, MISSING, names)

    def _assign(self, target: ast.expr, value: Any, names: Names) -> None:
        match target:
            case ast.Name(id=name):
                names[name] = value
            case ast.Attribute(value=parent, attr=name) | ast.Subscript(value=parent, slice=ast.Constant(str(name))):
                self._section(parent, names)[name] = value
            case ast.Tuple(elts=targets):
                is_matched = isinstance(value, list) and len(value) == len(targets)
                for at, inner in enumerate(targets):
                    self._assign(inner, value[at] if is_matched else MISSING, names)

    def _section(self, node: ast.expr, names: Names) -> Names:
        """The mapping that an assignment changes. It is made where only a base file holds it."""
        match node:
            case ast.Name(id=name):
                if name == BASES:
                    return names
                parent = names
            case ast.Attribute(value=above, attr=name) | ast.Subscript(value=above, slice=ast.Constant(str(name))):
                parent = self._section(above, names)
            case _:
                return {}
        if not isinstance(parent.get(name), dict):
            parent[name] = {}
        section: Names = parent[name]
        return section

    def value(self, node: ast.expr, names: Names) -> Any:
        """Return the value of an expression, which shares nothing with `names`."""
        match node:
            case ast.Constant(value=str() | None as value):
                return value
            case ast.Constant(value=value):
                return value if _is_number(value) else MISSING
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self.value(item, names) for item in items]
            case ast.Dict(keys=keys, values=values):
                written = [None if key is None else str(self.value(key, names)) for key in keys]
                return self._mapping(zip(written, values, strict=True), names)
            case ast.Call():
                return self._call(node, names)
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self._copy(self._look_up(node, names))
        return self._computed(node, names)

    def _computed(self, node: ast.expr, names: Names) -> Any:
        match node:
            case ast.BinOp(left=left, op=op, right=right):
                return _arithmetic(self.value(left, names), op, self.value(right, names))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return _arithmetic(0, ast.Sub(), self.value(operand, names))
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                condition = self.value(test, names)
                if isinstance(condition, bool):
                    return self.value(body if condition else otherwise, names)
            case ast.FormattedValue(value=inner, format_spec=None):
                return self.value(inner, names)
            case ast.JoinedStr(values=parts):
                return _joined([self.value(part, names) for part in parts])
        return MISSING

    def _look_up(self, node: ast.expr, names: Names) -> Any:
        match node:
            case ast.Name(id=name):
                return names.get(name, name if name in self._imported else MISSING)
            case ast.Attribute(value=ast.Name(id="_base_"), attr=name):
                return MISSING if name in names else f"${{{name}}}"
            case ast.Attribute(value=above, attr=name) | ast.Subscript(value=above, slice=ast.Constant(str(name))):
                parent = self._look_up(above, names)
                if isinstance(parent, dict):
                    return parent.get(name, MISSING)
                if isinstance(parent, str) and parent.partition(".")[0] == "torch":  # a type or a class
                    return f"{parent}.{name}"
        return MISSING

    def _call(self, call: ast.Call, names: Names) -> Any:
        function = _last_name(call.func)
        if function in _MAPPINGS:
            return self._arguments(call, names)
        if function == "int" and len(call.args) == 1:
            number = self.value(call.args[0], names)
            return int(number) if _is_number(number) else MISSING
        if function[:1].isupper() and call.keywords:  # a class, written as mmengine would name it
            return {"type": function} | self._arguments(call, names)
        return MISSING

    def _arguments(self, call: ast.Call, names: Names) -> Names:
        unnamed = [(None, argument) for argument in call.args]
        return self._mapping([*unnamed, *((keyword.arg, keyword.value) for keyword in call.keywords)], names)

    def _mapping(self, items: Iterable[tuple[str | None, ast.expr]], names: Names) -> Names:
        mapping: Names = {}
        for key, node in items:
            value = self.value(node, names)
            if key is not None:
                mapping[key] = value
            elif isinstance(value, dict):  # `**other`
                mapping |= value
        return mapping

    def _copy(self, value: Any) -> Any:
        """Copies are counted, since each line can double the one before it."""
        self._steps += 1
        if self._steps > MAX_VALUES:
            raise Malformed(f"more than {MAX_VALUES:,} values")
        if isinstance(value, dict):
            return {key: self._copy(inner) for key, inner in value.items()}
        return [self._copy(inner) for inner in value] if isinstance(value, list) else value


def _file_of(line: ast.ImportFrom) -> str:
    """`from .._base_.resnet import *` reads `../_base_/resnet.py`."""
    return "../" * max(line.level - 1, 0) + (line.module or "").replace(".", "/") + ".py"


def _joined(parts: list[Any]) -> str:
    if MISSING in parts or not all(isinstance(part, str | int | float) for part in parts):
        return MISSING
    text = "".join(map(str, parts))
    return text if len(text) <= MAX_TEXT_LENGTH else MISSING


def _arithmetic(left: Any, op: ast.operator, right: Any) -> Any:
    if isinstance(op, ast.Add) and isinstance(left, str) and isinstance(right, str):
        return _joined([left, right])
    if not (_is_number(left) and _is_number(right) and type(op) in _OPERATORS):
        return MISSING
    if isinstance(op, ast.Pow) and abs(right) > MAX_EXPONENT:
        return MISSING
    try:
        result = _OPERATORS[type(op)](left, right)
    except ArithmeticError:
        return MISSING
    return result if _is_number(result) else MISSING
