"""The arithmetic in `blueprints.json`: Python expressions over a config's keys."""

import ast
import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

Lookup = Callable[[str], Any]

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.Gt: operator.gt,
    ast.Is: operator.is_,
    ast.In: lambda item, items: item in (items or ()),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": int,
    "len": len,
    "max": max,
    "min": min,
    "round": round,
    "ceil": math.ceil,
    "floor": math.floor,
}
ERRORS = (ArithmeticError, LookupError, TypeError, ValueError)  # what values of the wrong kind raise


def evaluate(expression: str | int, lookup: Lookup) -> Any:
    """Work an expression out. `lookup` gives the value of each name, such as `text_config.hidden_size`."""
    return expression if isinstance(expression, int) else _value(_parsed(expression), lookup)


@cache
def names_in(expression: str | int) -> frozenset[str]:
    """List the names that an expression looks up."""
    return frozenset() if isinstance(expression, int) else frozenset(_names(_parsed(expression)))


@cache
def _parsed(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def _names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name | ast.Attribute):
        return [_dotted(node)]
    children = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    return [name for child in children for name in _names(child)]


def _dotted(node: Any) -> str:
    return f"{_dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else str(node.id)


def _number(node: ast.expr, lookup: Lookup) -> int | float:
    """Refuse text and lists, which Python would multiply."""
    value = _value(node, lookup)
    if not isinstance(value, int | float):
        raise TypeError(f"{ast.unparse(node)} is not a number")
    return value


def _value(node: ast.expr, lookup: Lookup) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name() | ast.Attribute():
            return lookup(_dotted(node))
        case ast.BinOp(left, sign, right):
            return _ARITHMETIC[type(sign)](_number(left, lookup), _number(right, lookup))
        case ast.UnaryOp(ast.USub(), operand):
            return -_number(operand, lookup)
        case ast.Compare(left, [sign], [right]):
            return _COMPARISONS[type(sign)](_value(left, lookup), _value(right, lookup))
        case ast.IfExp(test, body, otherwise):
            return _value(body if _value(test, lookup) else otherwise, lookup)
        case ast.Subscript(items, index):
            return _value(items, lookup)[_value(index, lookup)]
        case ast.Call(ast.Name(name), arguments):
            return _FUNCTIONS[name](*(_value(argument, lookup) for argument in arguments))
    raise NotImplementedError(ast.unparse(node))
