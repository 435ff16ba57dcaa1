"""Frozen dataclasses that cost little to define.

`@dataclass(frozen=True)` writes and compiles six methods for each class, which for all our records took an eighth of a
check's time. These share one of each.
"""

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**options):
        """Stand in for the mark that tells type checkers about `record`."""
        return lambda function: function


_Class = TypeVar("_Class")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[_Class]) -> type[_Class]:
    """Make a class behave as `@dataclass(frozen=True)` does. `fields` and `replace` work on it."""
    made: Any = dataclass(init=False, repr=False, eq=False)(cls)
    made._compared = tuple(one.name for one in fields(made) if one.compare)
    made.__init__ = _initializer(made)
    made.__setattr__ = made.__delattr__ = _refuse_change
    made.__eq__, made.__hash__, made.__repr__ = _equals, _hash, _repr
    return cls


def _initializer(cls: Any) -> Callable[..., None]:
    members = fields(cls)
    names = dict.fromkeys(one.name for one in members)
    positional = [one.name for one in members if not one.kw_only]
    defaults = {one.name: one.default for one in members if one.default is not MISSING}
    factories = {one.name: one.default_factory for one in members if one.default_factory is not MISSING}
    post_init = getattr(cls, "__post_init__", None)

    def __init__(self: Any, /, *ordered: Any, **named: Any) -> None:
        given = dict(zip(positional, ordered, strict=False), **named) if ordered else named
        values = vars(self)
        values.update(defaults, **given)
        for name, factory in factories.items():
            if name not in given:
                values[name] = factory()
        if len(given) != len(ordered) + len(named) or values.keys() != names.keys():
            raise TypeError(f"{cls.__name__} takes {', '.join(names)}; it got {len(ordered)} and {list(named)}")
        if post_init:
            post_init(self)

    return __init__


def _refuse_change(self: Any, name: str, *value: Any) -> None:
    raise FrozenInstanceError(f"cannot change field {name!r}")


def _values(self: Any) -> tuple[Any, ...]:
    return tuple(getattr(self, name) for name in self._compared)


def _equals(self: Any, other: Any) -> Any:
    return _values(self) == _values(other) if type(other) is type(self) else NotImplemented


def _hash(self: Any) -> int:
    return hash(_values(self))


def _repr(self: Any) -> str:
    shown = (f"{one.name}={getattr(self, one.name)!r}" for one in fields(self) if one.repr)
    return f"{type(self).__name__}({', '.join(shown)})"
