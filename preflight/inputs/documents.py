"""YAML, JSON, TOML, INI and Python configs as plain values. Mapping keys are always text."""

import json
import os
import re
import sys
from typing import Any, NamedTuple

from preflight.inputs.files import read_text
from preflight.inputs.scalars import WrittenFloat
from preflight.inputs.yaml_reader import MAX_DEPTH, MAX_VALUES, Malformed, read_yaml
from preflight.records.errors import InputError


class Document(NamedTuple):
    """A parsed file."""

    path: str
    format: str  # yaml, json, toml, ini or python
    parts: tuple[Any, ...]  # a YAML file may hold several documents; empty ones are left out
    repeated: tuple[str, ...] = ()  # keys that some mapping holds twice; the last one won

    @property
    def data(self) -> Any:
        """The first document, or None."""
        return self.parts[0] if self.parts else None


def load_document(path: str) -> Document:
    """Read and parse a file that the user named."""
    return parse_document(read_text(path), path)


def parse_document(text: str, path: str) -> Document:
    """Parse in the format that the name suggests, then in the others. An error is that of the first."""
    formats = _likely_formats(text, os.path.splitext(path)[1].lower())
    errors = []
    for name in formats:
        try:
            parts, repeated = _READERS[name](text)
        except RecursionError:
            errors.append(f"nested more than {MAX_DEPTH} levels deep")
        except ValueError as error:
            errors.append(str(error))
        else:
            parts = [part for part in parts if part is not None]
            if not errors or all(isinstance(part, dict) for part in parts):
                return Document(path, name, tuple(parts), tuple(repeated))
    kind = "as a Python config" if formats[0] == "python" else formats[0].upper()
    raise InputError(f"{path}: not valid {kind}: {errors[0]}")


def _likely_formats(text: str, suffix: str) -> list[str]:
    if suffix == ".py":
        return ["python"]
    if suffix == ".toml":
        return ["toml", "json"]
    if suffix == ".json" or text.lstrip().startswith("{"):
        return ["json", "yaml"]
    if suffix not in (".yaml", ".yml") and re.search(r"^([\w.\"-]+[ \t]*=|--\w)", text, re.MULTILINE):
        return ["toml", "yaml", "ini"]
    return ["yaml"]


def _read_python(text: str) -> tuple[list[Any], list[str]]:
    from preflight.inputs.python_reader import read_python

    return [_bounded(read_python(text))], []


def _read_ini(text: str) -> tuple[list[Any], list[str]]:
    from preflight.inputs.ini_reader import read_ini

    return read_ini(text)


def _read_json(text: str) -> tuple[list[Any], list[str]]:
    repeated: list[str] = []

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        built: dict[str, Any] = {}
        for key, value in pairs:
            if key in built:
                repeated.append(key)
            built[key] = value
        return built

    def read(source: str) -> Any:
        return json.loads(source, parse_float=WrittenFloat, object_pairs_hook=mapping)

    try:
        data = read(text)
    except json.JSONDecodeError:
        repeated.clear()
        data = read(_without_json_comments(text))
    return [_bounded(data)], repeated


def _without_json_comments(text: str) -> str:
    """Drops the comments and trailing commas that editors allow. Line numbers stay as they were."""
    string = r'("(?:[^"\\\n]|\\.)*"?)'
    text = re.sub(string + r"|//[^\n]*|/\*.*?(?:\*/|\Z)", lambda m: m[1] or "\n" * m[0].count("\n"), text, flags=re.S)
    return re.sub(string + r"|,(?=\s*[}\]])", lambda m: m[1] or "", text)


def _read_toml(text: str) -> tuple[list[Any], list[str]]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    if re.search(rf"^[ \t\[]*(?:[^.=#\n]+\.){{{MAX_DEPTH}}}", text, re.MULTILINE):  # quadratic in tomllib
        raise Malformed(f"nested more than {MAX_DEPTH} levels deep")
    return [_bounded(tomllib.loads(text, parse_float=WrittenFloat))], []


def _bounded(data: Any) -> Any:
    level, seen = [data], 0
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
        ]
        seen += len(level)
        if seen > MAX_VALUES:
            raise Malformed(f"more than {MAX_VALUES:,} values")
        if not level:
            return data
    raise Malformed(f"nested more than {MAX_DEPTH} levels deep")


_READERS = {"yaml": read_yaml, "json": _read_json, "toml": _read_toml, "ini": _read_ini, "python": _read_python}
