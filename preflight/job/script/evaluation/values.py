"""What an expression of the script may hold, and how sure we are of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from preflight.job.script.start import Topology

MAX_TEXT = 4096
MAX_NUMBER = 2**63
MAX_NESTING = 4

_OPAQUE = object()
_CONSTANTS = (str, int, float, bool, type(None))


class Certainty(IntEnum):
    """How sure it is that a line runs, or that a value is the real one."""

    UNLIKELY = 0
    POSSIBLE = 1
    LIKELY = 2
    CERTAIN = 3


UNLIKELY, POSSIBLE, LIKELY, CERTAIN = Certainty


class Flag(NamedTuple):
    """The flag that a value comes from."""

    name: str
    is_given: bool  # otherwise this is its default
    is_exact: bool = True  # otherwise the value was worked out from the flag's
    value: Any = None  # the flag's own, if that is a constant


class Value(NamedTuple):
    """A constant, a container, a function or a library's object; or by default, something that we cannot know."""

    held: Any = _OPAQUE
    certainty: Certainty = CERTAIN
    flag: Flag | None = None
    formula: Callable[[Topology], Any] | None = None  # where it depends on the counts; `held` is then an example

    @property
    def is_unknown(self) -> bool:
        """Whether nothing at all is known of it."""
        return self.held is _OPAQUE

    @property
    def is_constant(self) -> bool:
        """Whether it is a text, a number, a boolean or None."""
        return isinstance(self.held, _CONSTANTS)

    def at_most(self, certainty: Certainty) -> Value:
        """Return the same value, no more certain than this."""
        return self if self.certainty <= certainty else Value(self.held, certainty, self.flag, self.formula)


UNKNOWN = Value()
NONE = Value(None)


class External(NamedTuple):
    """Something of a library, by its full name: `torch.bfloat16`, or `torch.optim.SGD()` for what a call returned."""

    name: str
    call: Any = None  # the Call that it comes from


class Mutable:
    """Something that code which we cannot follow may change."""

    is_open = False  # it may hold more than we saw

    def blur(self) -> None:
        """Stop being sure of what it holds."""
        self.is_open = True


class Items(Mutable):
    """A list, a tuple or a set."""

    def __init__(self, values: Iterable[Value], is_open: bool = False, is_argv: bool = False) -> None:
        self.values = list(values)
        self.is_open = is_open
        self.is_argv = is_argv  # it holds words of the command line

    def blur(self) -> None:
        if not self.is_open:
            self.is_open = True
            blur(*self.values)


class Table(Mutable):
    """A dict, or the names of an object, a function or a module."""

    def __init__(self, entries: Mapping[Any, Value] | None = None, is_open: bool = False) -> None:
        self.entries = dict(entries or {})
        self.is_open = is_open
        self._trusted = set(self.entries)  # written since it was last blurred

    def blur(self) -> None:
        trusted, self._trusted, self.is_open = self._trusted, set(), True
        blur(*(self.entries[key] for key in trusted if key in self.entries))

    def get(self, key: Any) -> Value | None:
        """Return what a key holds, or None if we saw no such key."""
        value = self.entries.get(key)
        return value if value is None or key in self._trusted else value.at_most(LIKELY)

    def set(self, key: Any, value: Value, certainty: Certainty = CERTAIN) -> None:
        """Write a value on a line that is so certain to run."""
        old = self.get(key)
        if old is None or certainty == CERTAIN:
            self.entries[key] = value.at_most(certainty)
        else:
            self.entries[key] = either(old, value, certainty)
        self._trusted.add(key)

    def known(self) -> dict[Any, Value]:
        """Return every key that we saw, with its value."""
        return {key: value for key in self.entries if (value := self.get(key)) is not None}


class Instance(NamedTuple):
    """An object with attributes: parsed arguments, a local module, or an instance of a local class."""

    attributes: Table
    of_class: Any = None  # a LocalClass


def blur(*values: Value) -> None:
    """Stop being sure of what these values hold, as code that we cannot follow has them."""
    for value in values:
        held = value.held.attributes if isinstance(value.held, Instance) else value.held
        if isinstance(held, Mutable):
            held.blur()


def either(old: Value, new: Value, certainty: Certainty) -> Value:
    """Return the likelier of an old value and one that replaces it with this certainty."""
    if old.held is new.held or (old.is_constant and old.held == new.held and type(old.held) is type(new.held)):
        return old.at_most(max(new.certainty, min(old.certainty, LIKELY)))
    kept, dropped = old.at_most(LIKELY), new
    if certainty >= min(LIKELY, old.certainty):
        kept, dropped = new.at_most(certainty), old
    blur(dropped)  # a later change to this name may go to that object, unseen
    return kept


def least_certain(values: Iterable[Value]) -> Certainty:
    """Return the certainty of what follows from all of these."""
    return min((value.certainty for value in values), default=CERTAIN)


def plain(value: Value, depth: int = MAX_NESTING) -> Value:
    """Return the value with Python's own lists in it, or UNKNOWN if it holds anything but constants."""
    if value.is_constant:
        return value
    if not isinstance(value.held, Items) or not depth or len(value.held.values) > MAX_TEXT:
        return UNKNOWN
    items = [plain(item, depth - 1) for item in value.held.values]
    if any(item.is_unknown for item in items):
        return UNKNOWN
    certainty = min(least_certain([value, *items]), LIKELY if value.held.is_open else CERTAIN)
    return Value([item.held for item in items], certainty, value.flag)


def wrapped(data: Any) -> Value:
    """Return a constant, or a list of them, as a value. Anything else, or anything huge, is unknown."""
    if isinstance(data, list | tuple):
        return Value(Items(map(wrapped, data))) if len(data) <= MAX_TEXT else UNKNOWN
    if isinstance(data, str):
        return Value(data) if len(data) <= MAX_TEXT else UNKNOWN
    if isinstance(data, int | float):
        return Value(data) if abs(data) < MAX_NUMBER else UNKNOWN
    return NONE if data is None else UNKNOWN


def computed(function: Callable[..., Any], *operands: Value) -> Value:
    """Apply a pure function to constants. The result keeps their certainty, their flag and their formula."""
    known = [plain(operand) for operand in operands]
    if any(operand.is_unknown for operand in known):
        return UNKNOWN
    try:
        result = wrapped(function(*(operand.held for operand in known)))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return UNKNOWN
    flags = [operand.flag for operand in known if operand.flag]
    flag = max(flags, key=lambda flag: flag.is_given)._replace(is_exact=False) if flags else None

    @cache  # an operand may be used many times over
    def formula(counts: Topology) -> Any:
        return function(*(operand.formula(counts) if operand.formula else operand.held for operand in known))

    depends = any(operand.formula for operand in known)
    return Value(result.held, least_certain(known), flag, formula if depends else None)


def chance(value: Value) -> Certainty | None:
    """Return how sure it is that the value is true. None: it is surely false."""
    held, certainty = value.held, value.certainty
    if isinstance(held, Items | Table):
        certainty = min(certainty, LIKELY if held.is_open else CERTAIN)
        is_true = bool(held.values if isinstance(held, Items) else held.entries)
        if held.is_open and not is_true:
            return POSSIBLE
    elif value.is_unknown or isinstance(held, External):
        return POSSIBLE
    else:
        is_true = bool(held)
    if certainty == CERTAIN:
        return CERTAIN if is_true else None
    return LIKELY if is_true else UNLIKELY


def opposite(certainty: Certainty | None) -> Certainty | None:
    """Return the chance of the other branch."""
    return {None: CERTAIN, UNLIKELY: LIKELY, POSSIBLE: POSSIBLE, LIKELY: UNLIKELY, CERTAIN: None}[certainty]


def update(table: Table, other: Value, certainty: Certainty) -> None:
    """Follow `table.update(other)`."""
    if not isinstance(other.held, Table) or other.held.is_open or other.certainty < CERTAIN:
        table.blur()
    if isinstance(other.held, Table):
        for key, value in other.held.known().items():
            table.set(key, value, min(certainty, other.certainty))
