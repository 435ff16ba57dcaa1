"""`$((...))`, where it is plain arithmetic on known numbers."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

MAX_LENGTH = 200


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)  # towards zero, as in C


_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda a, b: a - b * _divide(a, b),
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def calculate(expression: str, variable: Callable[[str], str | None]) -> int | None:
    """Return the value of `$((expression))`, or None if only the run can know it."""
    if len(expression) > MAX_LENGTH:
        return None
    numbers = re.sub(r"\b[A-Za-z_]\w*", lambda name: f"({variable(name[0]) or '?'})", expression)
    if (
        len(numbers) > MAX_LENGTH
        or not re.fullmatch(r"[-+*/%()<>=!0-9\s]+", numbers)
        or re.search(r"[\d)]\s*\(", numbers)
    ):
        return None
    try:
        number = _value(ast.parse(" ".join(numbers.split()), mode="eval").body)
    except (SyntaxError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
        return None
    return number if abs(number) < 2**63 else None


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return int(_OPERATORS[type(sign)](_value(left), _value(right)))
    raise SyntaxError
