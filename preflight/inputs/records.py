"""Records to plain values and back. Both follow a record's fields and types, so a new field needs no code."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from preflight.inputs import scalars
from preflight.records.fieldtypes import NOT_STORED
from preflight.records.spelling import nearest


def plain(value: Any) -> Any:
    """Return a record, and all that it holds, as the dictionaries and lists of JSON."""
    if names := field_names(value.__class__):
        return {name: plain(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [plain(item) for item in value]
    return value


@cache
def field_names(kind: Any) -> tuple[str, ...]:
    """Return the stored fields of a record's class or a named tuple's. Any other type has none."""
    if is_dataclass(kind):
        return tuple(field.name for field in fields(kind) if field.metadata != NOT_STORED)
    return getattr(kind, "_fields", ())


@cache
def _hints(record: type) -> dict[str, Any]:
    return get_type_hints(record, include_extras=True)


def lowered(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return a mapping with its keys spelt as fields are."""
    return {str(key).strip().lower().replace("-", "_"): value for key, value in data.items()}


class RecordReader:
    """Builds records from a file's parsed content. A bad value raises ValueError, which names its key and the cure.

    `noun` is what errors call a key, and `parsers` adds the marks of `Annotated` fields.
    """

    def __init__(self, noun: str, parsers: Mapping[Any, Callable[[Any], Any]]) -> None:
        self._noun = noun
        self._parsers = {**_PARSERS, **parsers}

    def read(self, kind: Any, value: Any, key: str) -> Any:
        """Read a value of this type."""
        origin, arguments = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType):
            return None if value is None else self.read(arguments[0], value, key)
        if origin is tuple:
            return self.read_list(arguments[0], value, key)
        if origin is not Mapping and not field_names(kind):
            try:
                return self.read_scalar(arguments[1] if origin is Annotated else kind, value, key)
            except ValueError as error:
                raise ValueError(f"{key} is {scalars.shown(value)}; write {error}") from None
        if not isinstance(value, Mapping):
            raise ValueError(f"{key} is {scalars.shown(value)}; write a mapping of keys to values")
        if origin is not Mapping:
            return self.read_record(kind, lowered(value), key)
        items = {}
        for name, item in value.items():
            is_empty_text = item is None and arguments[1] is str
            items[name] = "" if is_empty_text else self.read(arguments[1], item, f"{key}.{name}")
        return items

    def read_scalar(self, kind: Any, value: Any, key: str) -> Any:
        """Read a number, a word or a truth value."""
        return self._parsers[kind](value)

    def read_list(self, kind: Any, value: Any, key: str) -> tuple[Any, ...]:
        """Read a list, for which its only item may stand."""
        items = value if isinstance(value, list) else [value]
        return tuple(self.read(kind, item, f"{key}[{number}]") for number, item in enumerate(items))

    def read_record(self, record: type, data: dict[str, Any], key: str) -> Any:
        """Read a record. A field that is left out or empty keeps its default."""
        names, prefix = field_names(record), f"{key}." if key else ""
        values = {}
        for name, value in data.items():
            if name not in names:
                meant = nearest(name, names)
                cure = f"the nearest is {prefix}{meant}" if meant else f"the keys here are {', '.join(names)}"
                raise ValueError(f"{scalars.shown(prefix + name)} is not {self._noun}; {cure}")
            if not scalars.is_empty(value):
                values[name] = self.read(_hints(record)[name], value, prefix + name)
        return record(**values)


_PARSERS: dict[Any, Callable[[Any], Any]] = {
    "size": scalars.size,
    bool: scalars.boolean,
    float: scalars.number,
    int: lambda value: scalars.integer(value, most=scalars.LARGEST),
    str: scalars.text,
}
