"""Turning what a user wrote for a job key into its value."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from preflight.inputs import scalars
from preflight.records.keys import KEYS
from preflight.records.units import DTYPE_BYTES, MiB

MAX_DIMENSIONS = 16
LEAST_ASKED_BYTES = 16 * MiB

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1}
_ASKED_SIZES = ("resources.memory", "resources.shm")
_DTYPE_ALIASES = {"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_DTYPE_ALIASES |= {"fp64": "float64", "double": "float64", "long": "int64", "int": "int32", "byte": "uint8"}

_ALIASES: dict[str, dict[str, Any]] = {
    "launch.device": {"gpu": "cuda"},
    "dataset.cache": {"true": "ram", "false": "none"},
    "train.offload": {"false": "none"},
    "train.precision": {"32": "fp32", "32true": "fp32", "float32": "fp32", "16mixed": "fp16-mixed"}
    | {"16true": "fp16-true"},
}


def parse_value(key: str, written: Any) -> Any:
    """Return a job key's value from what was written. Raises ValueError with what the key expects."""
    kind = KEYS[key].kind
    if key in _ASKED_SIZES:
        return _asked_size(written)
    if isinstance(kind, tuple):
        return _choice(written, kind, _ALIASES.get(key, {}))
    return _PARSERS[kind](written)


def _bare(value: Any) -> str:
    return re.sub(r"[-_ ]", "", scalars.text(value).lower())


def _choice(written: Any, choices: tuple[Any, ...], aliases: Mapping[str, Any]) -> Any:
    known = {_bare(choice): choice for choice in choices} | dict(aliases)
    word = _bare(written) if isinstance(written, str | int | float) else ""
    if word not in known and all(type(choice) is int for choice in choices):
        with suppress(ValueError):
            word = str(scalars.integer(written))
    if word not in known and "true" in known:
        word = {"yes": "true", "on": "true", "1": "true", "no": "false", "off": "false", "0": "false"}.get(word, word)
    if word not in known:
        raise ValueError("one of " + ", ".join(scalars.text(choice) for choice in choices))
    return known[word]


def _asked_size(written: Any) -> int:
    """Slurm's bare numbers are MiB, so one that is too small to be bytes is refused."""
    size = scalars.size(written)
    if 0 < size < LEAST_ASKED_BYTES and not scalars.text(written).strip()[-1].isalpha():
        raise ValueError(f"a size with its unit, such as {size}MiB")
    return size


def _ranks(written: Any) -> int | str:
    if isinstance(written, str) and written.strip().lower() in ("auto", "gpu"):
        return "auto"
    return scalars.integer(written, least=1)


def _ranks_or_node(written: Any) -> int | str:
    if isinstance(written, str) and written.strip().lower() == "node":
        return "node"
    return scalars.integer(written, least=1)


def _mapping(written: Any) -> dict[str, Any]:
    if not isinstance(written, Mapping):
        raise ValueError("a mapping, such as {hidden_size: 768, num_hidden_layers: 12}")
    return {str(name): value for name, value in written.items()}


def _fraction(written: Any) -> float:
    if (value := scalars.number(written)) > 1:
        raise ValueError("a number from 0 to 1")
    return float(value)


def _duration(written: Any) -> int:
    """Seconds, `1d12h`, `90 min` or `1-12:00:00`. `12:00` is refused, as Slurm's is minutes and a clock's is hours."""
    text = re.sub(r"\s", "", scalars.text(written).lower()) if isinstance(written, str | int | float) else ""
    text = re.sub(r"^(\d+)-(?=\d+:)", r"\1d", text)
    text = re.sub(r"(?<![\d:])(\d+):(\d\d):(\d\d)$", r"\1h\2m\3s", text)
    parts = re.findall(r"(\d{1,10}(?:\.\d{1,9})?)(d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec)?|$)", text)
    seconds = round(sum(float(amount) * _SECONDS[unit[:1]] for amount, unit in parts))
    is_whole = "".join(map("".join, parts)) == text and (len(parts) == 1 or all(unit for _, unit in parts))
    if not (seconds and is_whole):
        raise ValueError("a time such as 12h, 90min or 1-12:00:00, or a number of seconds")
    return seconds


def _dtype(written: Any) -> str:
    name = str(written).strip().lower().removeprefix("torch.").removeprefix("np.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in DTYPE_BYTES:
        raise ValueError("one of " + ", ".join(DTYPE_BYTES))
    return name


def _shape(written: Any) -> tuple[int, ...]:
    parts = re.split(r"\s*[,x×]\s*", written.strip("[]() ,")) if isinstance(written, str) else written
    parts = parts if isinstance(parts, list | tuple) else [parts]
    try:
        shape = tuple(scalars.integer(part, least=1) for part in parts)
    except ValueError:
        shape = ()
    if not 0 < len(shape) <= MAX_DIMENSIONS:
        raise ValueError("a list of positive whole numbers, such as [3, 224, 224]")
    return shape


def _names(written: Any) -> tuple[str, ...]:
    parts = re.split(r"[,\s]+", written) if isinstance(written, str) else written
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        raise ValueError("a list of names")
    return tuple(dict.fromkeys(part.strip() for part in parts if part.strip()))


def _variables(written: Any) -> dict[str, str]:
    if not isinstance(written, Mapping) or any(isinstance(value, dict | list) for value in written.values()):
        raise ValueError("a mapping of variables to values, such as {NCCL_DEBUG: INFO}")
    return {str(name): "" if value is None else scalars.text(value) for name, value in written.items()}


def _text(written: Any) -> str:
    text = written.__fspath__() if hasattr(written, "__fspath__") else scalars.text(written)
    if "\0" in text:
        raise ValueError("text without a NUL character")
    return str(text).strip()


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "boolean": scalars.boolean,
    "count": scalars.count,
    "dtype": _dtype,
    "duration": _duration,
    "fraction": _fraction,
    "mapping": _mapping,
    "names": _names,
    "natural": scalars.integer,
    "number": scalars.number,
    "path": _text,
    "port": lambda written: scalars.integer(written, most=65535),
    "positive": lambda written: scalars.integer(written, least=1),
    "ranks": _ranks,
    "ranks_or_node": _ranks_or_node,
    "shape": _shape,
    "size": scalars.size,
    "text": _text,
    "variables": _variables,
}
