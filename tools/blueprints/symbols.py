"""Numbers that remember how they were worked out from a config, so that a tensor's shape becomes a formula."""

import builtins
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from preflight.sizing.model.config_values import INDEX
from preflight.sizing.model.older_keys import MAX_LAYERS

conditions: dict[str, None] = {}  # every test that was made on a symbol, in order
lengths: dict[int, str] = {}  # the formula behind the latest loop of each length


def formula(value: Any) -> str:
    """Write a symbol or a plain number as an operand."""
    return value.formula if isinstance(value, Symbol) else repr(value)


def symbol(value: Any, name: str) -> Any:
    """Wrap a number or a list. Other values stay as they are."""
    if isinstance(value, list | tuple):
        return Items(value, name)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    wrapped = Whole(value) if isinstance(value, int) else Real(value)
    wrapped.formula = name
    return wrapped


def plain(value: Any) -> Any:
    """Undo `symbol`."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value[:]]
    if isinstance(value, Symbol):
        return value.real if isinstance(value, float) else int.__int__(value)  # type: ignore[arg-type]
    return value


def _arithmetic(function: Callable[[Any, Any], Any], sign: str) -> tuple[Any, Any]:
    def forward(left: Any, right: Any) -> Any:
        if not isinstance(left, int | float) or not isinstance(right, int | float):
            return NotImplemented
        return symbol(function(plain(left), plain(right)), f"({formula(left)}{sign}{formula(right)})")

    return forward, lambda right, left: forward(left, right)


def _comparison(function: Callable[[Any, Any], bool], sign: str) -> Any:
    def compare(left: Any, right: Any) -> Any:
        if not isinstance(right, int | float):
            return NotImplemented
        conditions[f"{formula(left)}{sign}{formula(right)}"] = None
        return function(plain(left), plain(right))

    return compare


def _call(function: Callable[..., Any]) -> Any:
    def call(*arguments: Any, **named: Any) -> Any:
        if named or not any(isinstance(argument, Symbol) for argument in arguments):
            return function(*arguments, **named)
        return symbol(function(*map(plain, arguments)), f"{function.__name__}({','.join(map(formula, arguments))})")

    return call


class Symbol:
    """A number with its formula. A test and its opposite are recorded alike, as they split builds alike."""

    formula: str

    __add__, __radd__ = _arithmetic(operator.add, "+")
    __sub__, __rsub__ = _arithmetic(operator.sub, "-")
    __mul__, __rmul__ = _arithmetic(operator.mul, "*")
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, "/")
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "//")
    __mod__, __rmod__ = _arithmetic(operator.mod, "%")
    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "==")
    __lt__, __ge__ = _comparison(operator.lt, "<"), _comparison(operator.ge, "<")
    __gt__, __le__ = _comparison(operator.gt, ">"), _comparison(operator.le, ">")
    __round__, __ceil__, __floor__ = _call(round), _call(math.ceil), _call(math.floor)

    def __pow__(self, exponent: Any) -> Any:
        is_square = isinstance(exponent, int) and plain(exponent) == 2
        return self * self if is_square else plain(self) ** plain(exponent)

    def __bool__(self) -> bool:
        conditions[self.formula] = None
        return bool(plain(self))

    def __hash__(self) -> int:
        return hash(plain(self))

    def __deepcopy__(self, memo: Any) -> "Symbol":
        return self


class Whole(Symbol, int):
    """An integer with its formula."""


class Real(Symbol, float):
    """A float with its formula."""


class Items(list[Any]):
    """A list of the config, whose numbers are symbols."""

    def __init__(self, items: Iterable[Any], name: str) -> None:
        super().__init__(items)
        self.name = name

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return item if isinstance(index, slice) else symbol(item, f"{self.name}[{formula(index)}]")

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in _range(symbol(len(self), f"len({self.name})")))

    def __deepcopy__(self, memo: Any) -> "Items":
        return self


class _Indices(list[Any]):
    """What `range` gives for a symbol."""

    length: str

    def __iter__(self) -> Iterator[Any]:
        for index in self[:]:
            lengths[len(self)] = self.length
            yield index
        lengths[len(self)] = self.length


def _range(*bounds: Any) -> Any:
    if len(bounds) != 1 or not isinstance(bounds[0], Symbol) or plain(bounds[0]) > MAX_LAYERS:
        return builtins.range(*bounds)
    indices = _Indices(symbol(index, INDEX) for index in builtins.range(plain(bounds[0])))
    indices.length = bounds[0].formula
    return indices


def _enumerate(items: Any, start: int = 0) -> Any:
    if not isinstance(items, Items) or start:
        return builtins.enumerate(items, start)
    return ((symbol(index, INDEX), item) for index, item in builtins.enumerate(items))


class _IntType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)

    def __call__(cls, *arguments: Any) -> Any:
        is_whole = len(arguments) == 1 and isinstance(arguments[0], Whole)
        return arguments[0] if is_whole else _call(int)(*arguments)


# Laid over the builtins of the modules that build a model, as Python's own would drop the formulas.
BUILTINS = {
    "range": _range,
    "enumerate": _enumerate,
    "max": _call(max),
    "min": _call(min),
    "int": _IntType("int", (), {}),
    "len": lambda items: symbol(len(items), f"len({items.name})") if isinstance(items, Items) else len(items),
}
