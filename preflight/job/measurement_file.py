"""A measurement as the `measured` section of a job file. Both directions follow the record's fields and types."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, is_dataclass, replace
from functools import cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from preflight.inputs import scalars
from preflight.job.values import parse_value
from preflight.records.errors import InputError
from preflight.records.keys import KEYS
from preflight.records.measurement import MEASURED_SCHEMA, STORED_FIELDS, Measurement
from preflight.records.source import Source
from preflight.records.spelling import nearest


def measurement_data(measurement: Measurement) -> dict[str, Any]:
    """Return the values that `read_measurement` reads back, ready for `json.dumps`."""
    data = asdict(measurement)
    return {name: data[name] for name in STORED_FIELDS if data[name] is not None}


def read_measurement(data: Mapping[str, Any], source: Source) -> Measurement:
    """Read the keys under `measured`. Raises InputError, naming `source`, for any that is not valid."""
    schema = data.get("schema", MEASURED_SCHEMA)
    if scalars.text(schema).strip() not in (f"{MEASURED_SCHEMA}", f"{MEASURED_SCHEMA}.0"):
        cure = f"write {MEASURED_SCHEMA} by measuring again, or upgrade preflight"
        raise InputError(f"{source}: measured.schema is {scalars.shown(schema)}; {cure}")
    try:
        measurement: Measurement = _read_record(Measurement, STORED_FIELDS, data, "measured")
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    return replace(measurement, source=source)


@cache
def _types(record: type) -> dict[str, Any]:
    return get_type_hints(record, include_extras=True)


def _read_record(record: Any, names: tuple[str, ...], written: Any, key: str) -> Any:
    values = {}
    for name, value in _expect(Mapping, written, key).items():
        if name not in names:
            meant = nearest(str(name), names, cutoff=0)
            raise ValueError(f"{scalars.shown(f'{key}.{name}')} is not a job key; the nearest is {key}.{meant}")
        if not scalars.is_empty(value):
            values[name] = _read(_types(record)[name], value, f"{key}.{name}")
    return record(**values)


def _read(kind: Any, written: Any, key: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return _read(arguments[0], written, key)
    if origin is tuple:
        return tuple(_read(arguments[0], item, key) for item in _expect(list | tuple, written, key))
    if origin is Mapping:
        return {str(name): _read(arguments[1], item, key) for name, item in _expect(Mapping, written, key).items()}
    if isinstance(kind, type) and is_dataclass(kind):
        return _read_record(kind, tuple(_types(kind)), written, key)
    try:
        return _PARSERS[arguments[1] if origin is Annotated else kind](written)
    except ValueError as error:
        raise ValueError(f"{key} is {scalars.shown(written)}; write {error}") from None


def _expect(kind: Any, written: Any, key: str) -> Any:
    if not isinstance(written, kind):
        raise ValueError(f"{key} is {scalars.shown(written)}; write {'a mapping' if kind is Mapping else 'a list'}")
    return written


def _job_values(written: Any) -> dict[str, Any]:
    if not isinstance(written, Mapping) or not all(key in KEYS for key in written):
        raise ValueError("a mapping of job keys to values, such as {train.batch_size: 8}")
    return {key: parse_value(key, value) for key, value in written.items()}


_PARSERS: dict[Any, Callable[[Any], Any]] = {
    "job keys": _job_values,
    "size": scalars.size,
    bool: scalars.boolean,
    int: scalars.integer,
    str: scalars.text,
}
