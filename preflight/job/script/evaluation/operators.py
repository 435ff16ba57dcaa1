"""Python's operators, on values that are known only in part."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from preflight.job.script.evaluation.values import (
    CERTAIN,
    LIKELY,
    MAX_TEXT,
    UNKNOWN,
    Certainty,
    External,
    Items,
    Table,
    Value,
    computed,
    least_certain,
)


def _on_numbers(function: Callable[[Any, Any], Any], most: float = float("inf")) -> Callable[[Any, Any], Any]:
    """A repeated text or a huge power could take any time and memory."""

    def checked(left: Any, right: Any) -> Any:
        if not isinstance(left, int | float) or not isinstance(right, int | float) or abs(right) > most:
            raise TypeError
        return function(left, right)

    return checked


_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mult: _on_numbers(operator.mul),
    ast.Mod: _on_numbers(operator.mod),
    ast.Pow: _on_numbers(operator.pow, most=64),
    ast.LShift: _on_numbers(operator.lshift, most=64),
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.Is: operator.eq,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, holder: item in holder,
}
_NEGATIONS: dict[type, type] = {ast.NotEq: ast.Eq, ast.IsNot: ast.Is, ast.NotIn: ast.In}


def binary(sign: ast.operator, left: Value, right: Value) -> Value:
    """Return `left + right` and its kind."""
    function = _BINARY.get(type(sign))
    return computed(function, left, right) if function else UNKNOWN


def compare(sign: type, left: Value, right: Value) -> Value:
    """Return `left == right` and its kind."""
    if sign in _NEGATIONS:
        return computed(operator.not_, compare(_NEGATIONS[sign], left, right))
    certainty = least_certain([left, right])
    if sign is ast.In and isinstance(right.held, Table) and left.is_constant:
        found = right.held.get(left.held)
        sureness = found.certainty if found else _absence(right.held)
        return Value(found is not None, min(certainty, max(sureness, LIKELY)))
    if sign in (ast.Eq, ast.Is) and not (left.is_constant and right.is_constant):
        return _is_same(left, right).at_most(certainty)
    return computed(_COMPARISONS[sign], left, right)


def _absence(table: Table) -> Certainty:
    return LIKELY if table.is_open else CERTAIN


def _is_same(left: Value, right: Value) -> Value:
    if left.is_unknown or right.is_unknown:
        return UNKNOWN
    externals = [value.held for value in (left, right) if isinstance(value.held, External)]
    if left.held is None or right.held is None:
        return Value(False, LIKELY if externals else CERTAIN)
    if len(externals) == 2 and not any(external.call for external in externals):  # torch.float16 has other names
        return Value(externals[0].name == externals[1].name, LIKELY)
    return computed(operator.eq, left, right)


def item_of(holder: Value, index: Value) -> Value:
    """Return `holder[index]`."""
    held, certainty = holder.held, least_certain([holder, index])
    if not index.is_constant:
        return UNKNOWN
    if isinstance(held, Table):
        found = held.get(index.held) or UNKNOWN
        flag = found.flag or (index.flag and index.flag._replace(is_exact=False))
        return found._replace(flag=flag).at_most(certainty)
    if isinstance(held, Items) and isinstance(index.held, int) and -len(held.values) <= index.held < len(held.values):
        return held.values[index.held].at_most(min(certainty, LIKELY if held.is_open else CERTAIN))
    if isinstance(held, External) and held.name.endswith(".__dict__"):  # `models.__dict__[name]`
        return Value(External(f"{held.name.removesuffix('__dict__')}{index.held}"), certainty, index.flag)
    return computed(operator.getitem, holder, index) if isinstance(held, str) else UNKNOWN


def slice_of(holder: Value, start: Value, stop: Value) -> Value:
    """Return `holder[start:stop]`."""
    if not all(isinstance(bound.held, int | None) for bound in (start, stop)):
        return UNKNOWN
    if not isinstance(held := holder.held, Items):
        return computed(lambda text, first, last: text[first:last], holder, start, stop)
    is_argv = held.is_argv and (start.held, stop.held) == (1, None)
    part = Items(held.values[start.held : stop.held], held.is_open, is_argv)
    return Value(part, least_certain([holder, start, stop]))


def joined(parts: list[Value]) -> Value:
    """Return the text of an f-string."""
    return computed(lambda *texts: "".join(map(str, texts)), *parts) if len(parts) < MAX_TEXT else UNKNOWN
