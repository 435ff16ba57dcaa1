"""Machine files. Both directions follow the records' own fields and types, so a new field needs no code here."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from preflight.inputs import scalars
from preflight.inputs.documents import load_document
from preflight.records.errors import InputError
from preflight.records.gpu import MAX_GPUS, Gpu
from preflight.records.machine import Machine
from preflight.records.software import Torch
from preflight.records.spelling import nearest
from preflight.records.units import UNLIMITED

SCHEMA = 1

_WORDS = {"runtime": ("docker", "kubernetes", "slurm", "wsl", "host"), "torch.flavour": ("cuda", "cpu", "rocm", "xpu")}


def load_machine(path: str) -> Machine:
    """Read a machine file."""
    document = load_document(path)
    if document.repeated:
        raise InputError(f"{path}: {document.repeated[0]} is given twice; keep one")
    if len(document.parts) > 1:
        raise InputError(f"{path}: holds {len(document.parts)} YAML documents; keep one machine in a file")
    return machine_from(document.data, path)


def machine_from(data: Any, where: str) -> Machine:
    """Build a machine from a file's parsed content. `where` names it in errors."""
    if not isinstance(data, dict):
        raise InputError(f"{where}: this is not a machine file; `preflight snapshot` writes one")
    data = _lowered(data)
    schema = data.pop("schema", None)
    if not scalars.is_empty(schema) and str(schema).strip() not in (str(SCHEMA), f"{SCHEMA}.0"):
        raise InputError(f"{where}: schema is {scalars.shown(schema)}, but we read {SCHEMA}; upgrade preflight")
    try:
        machine: Machine = _read(Machine, data, "")
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
    return machine


def machine_data(machine: Machine) -> dict[str, Any]:
    """Plain values that `machine_from` reads back as the same machine."""
    data: dict[str, Any] = {"schema": SCHEMA, **_written(machine)}
    if machine.torch.cuda is None and machine.torch.flavour is None:
        del data["torch"]["cuda"]  # null would claim a CPU build
    return data


def _field_names(value: Any) -> tuple[str, ...]:
    return tuple(field.name for field in fields(value)) if is_dataclass(value) else getattr(value, "_fields", ())


def _written(value: Any) -> Any:
    if names := _field_names(value):
        return {name: _written(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key: _written(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_written(item) for item in value]
    return "unlimited" if value == UNLIMITED else value


def _lowered(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower().replace("-", "_"): value for key, value in data.items()}


@cache
def _hints(record: type) -> dict[str, Any]:
    return get_type_hints(record, include_extras=True)


def _read(kind: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return None if value is None else _read(arguments[0], value, key)
    if origin is tuple:
        return _read_list(arguments[0], value, key)
    if origin is Mapping or _field_names(kind):
        if not isinstance(value, dict):
            raise ValueError(f"{key} is {scalars.shown(value)}; write a mapping of keys to values")
        if origin is Mapping:
            return {
                name: "" if item is None and arguments[1] is str else _read(arguments[1], item, f"{key}.{name}")
                for name, item in value.items()
            }
        return _read_record(kind, _lowered(value), key)
    try:
        if key in _WORDS and (value := str(value).strip().lower()) not in _WORDS[key]:
            raise ValueError("one of " + ", ".join(_WORDS[key]))
        return _PARSERS[arguments[1] if origin is Annotated else kind](value)
    except ValueError as error:
        raise ValueError(f"{key} is {scalars.shown(value)}; write {error}") from None


def _read_list(kind: Any, value: Any, key: str) -> tuple[Any, ...]:
    if isinstance(value, str) and not _field_names(kind):
        value = re.split(r"[,;\s]+", value.strip())
    items: list[Any] = []
    for number, item in enumerate(value if isinstance(value, list) else [value]):
        copies = 1
        if kind is Gpu and isinstance(item, dict):
            item = _lowered(item)
            count = item.pop("count", None)
            copies = 1 if scalars.is_empty(count) else _read(int, count, f"{key}[{number}].count")
            if len(items) + copies > MAX_GPUS:
                raise ValueError(f"{key} lists more than {MAX_GPUS} GPUs; describe one node")
        items += [_read(kind, item, f"{key}[{number}]")] * copies
    return tuple(items)


def _read_record(record: type, data: dict[str, Any], key: str) -> Any:
    hints, prefix = _hints(record), f"{key}." if key else ""
    if record is Torch and data.get("cuda", "") is None and scalars.is_empty(data.get("flavour")):
        data["flavour"] = next((name for name in ("rocm", "xpu") if f"+{name}" in str(data.get("version"))), "cpu")
    values = {}
    for name, value in data.items():
        if name not in hints:
            meant = nearest(name, hints)
            cure = f"the nearest is {prefix}{meant}" if meant else f"the keys here are {', '.join(hints)}"
            raise ValueError(f"{scalars.shown(prefix + name)} is not a machine key; {cure}")
        if not scalars.is_empty(value) or (value is not None and prefix + name == "wsl.config"):
            values[name] = _read(hints[name], value, prefix + name)
    return record(**values)


def _or_unlimited(parse: Callable[[Any], int]) -> Callable[[Any], int]:
    words = ("unlimited", "max", "infinity", "-1")
    return lambda value: UNLIMITED if str(value).strip().lower() in words else parse(value)


def _capability(value: Any) -> str:
    word = str(value).strip().lower().removeprefix("sm_")
    match = re.fullmatch(r"(\d{1,2})\.(\d)|(\d{1,2})(\d)[af]?|(\d)", word)
    if not match:
        raise ValueError('a compute capability such as "8.6"')
    if word in ("10", "11", "12"):  # no card that torch supports is 1.x
        return f"{word}.0"
    return f"{match[1] or match[3] or match[5]}.{match[2] or match[4] or 0}"


_PARSERS: dict[Any, Callable[[Any], Any]] = {
    "capability": _capability,
    "count limit": _or_unlimited(scalars.count),
    "size": scalars.size,
    "size limit": _or_unlimited(scalars.size),
    "version": lambda value: scalars.text(value).strip(),
    bool: scalars.boolean,
    float: scalars.number,
    int: lambda value: scalars.integer(value, most=scalars.LARGEST),
    str: scalars.text,
}
