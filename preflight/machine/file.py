"""Machine files."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from preflight.inputs import scalars
from preflight.inputs.documents import load_document
from preflight.inputs.records import RecordReader, field_names, lowered, plain
from preflight.records.errors import InputError
from preflight.records.gpu import MAX_GPUS, Gpu
from preflight.records.host import Wsl
from preflight.records.machine import Machine
from preflight.records.software import Torch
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
    data = lowered(data)
    schema = data.pop("schema", None)
    if not scalars.is_empty(schema) and str(schema).strip() not in (str(SCHEMA), f"{SCHEMA}.0"):
        raise InputError(f"{where}: schema is {scalars.shown(schema)}, but we read {SCHEMA}; upgrade preflight")
    try:
        machine: Machine = _MachineReader("a machine key", _PARSERS).read(Machine, data, "")
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
    return machine


def machine_data(machine: Machine) -> dict[str, Any]:
    """Plain values that `machine_from` reads back as the same machine."""
    data: dict[str, Any] = {"schema": SCHEMA, **_with_unlimited_in_words(plain(machine))}
    if machine.torch.cuda is None and machine.torch.flavour is None:
        del data["torch"]["cuda"]  # null would claim a CPU build
    return data


def _with_unlimited_in_words(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_unlimited_in_words(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_unlimited_in_words(item) for item in value]
    return "unlimited" if value == UNLIMITED else value


class _MachineReader(RecordReader):
    """Adds the shorthands that people write in a machine file."""

    def read_scalar(self, kind: Any, value: Any, key: str) -> Any:
        if key in _WORDS and (value := str(value).strip().lower()) not in _WORDS[key]:
            raise ValueError("one of " + ", ".join(_WORDS[key]))
        return super().read_scalar(kind, value, key)

    def read_list(self, kind: Any, value: Any, key: str) -> tuple[Any, ...]:
        if isinstance(value, str) and not field_names(kind):
            value = re.split(r"[,;\s]+", value.strip())
        if kind is not Gpu:
            return super().read_list(kind, value, key)
        gpus: list[Gpu] = []
        for number, item in enumerate(value if isinstance(value, list) else [value]):
            count = None
            if isinstance(item, dict):
                item = lowered(item)
                count = item.pop("count", None)
            copies = 1 if scalars.is_empty(count) else self.read(int, count, f"{key}[{number}].count")
            if len(gpus) + copies > MAX_GPUS:
                raise ValueError(f"{key} lists more than {MAX_GPUS} GPUs; describe one node")
            gpus += [self.read(Gpu, item, f"{key}[{number}]")] * copies
        return tuple(gpus)

    def read_record(self, record: type, data: dict[str, Any], key: str) -> Any:
        if record is Torch and data.get("cuda", "") is None and scalars.is_empty(data.get("flavour")):
            version = str(data.get("version"))
            data["flavour"] = next((name for name in ("rocm", "xpu") if f"+{name}" in version), "cpu")
        found = super().read_record(record, data, key)
        if record is Wsl and data.get("config") is not None:  # an empty file is not a missing one
            from preflight.machine.wslconfig import parse_wslconfig

            text = scalars.text(data["config"])
            return replace(found, config=text, settings=parse_wslconfig(text))
        return found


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
    "size limit": _or_unlimited(scalars.size),
    "version": lambda value: scalars.text(value).strip(),
}
