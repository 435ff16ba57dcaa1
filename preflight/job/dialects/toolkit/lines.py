"""Changes of a config's own keys, written as the user's file or command would hold them."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from preflight.fixes.writing import yaml_value
from preflight.job.dialects.toolkit.tree import COMMAND, Tree


def lines(tree: Tree, changes: Mapping[str, Any]) -> str:
    nested: dict[str, Any] = {}
    words = []
    for name, value in changes.items():
        entry = tree.entry(name)
        parts = entry.parts if entry else tuple((tree.prefix + name).split("."))
        syntax = tree.command_syntax if entry and entry.file == COMMAND else tree.syntax
        if value is None and (not entry or syntax != "flag"):
            words += [f"# remove {'.'.join(parts)}"] if tree.has(name) else []
        elif syntax == "word":
            words.append(shlex.quote(f"{'' if entry else '++'}{'.'.join(parts)}={_bare(value)}"))
        elif syntax == "flag":
            words.append(_flag(".".join(parts), value, was_switch=bool(entry and entry.value is True)))
        else:
            _insert(nested, parts, value)
    in_file = _WRITERS[tree.syntax](nested) if nested else []
    heading = [f"# in {tree.file}"] if in_file and tree.is_referenced else []
    return "\n".join(heading + in_file + words)


def _insert(nested: dict[str, Any], parts: tuple[str, ...], value: Any) -> None:
    for part in parts[:-1]:
        if not isinstance(nested.get(part), dict):
            nested[part] = {}
        nested = nested[part]
    nested[parts[-1]] = value


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _flag(name: str, value: Any, was_switch: bool) -> str:
    if value is None or (was_switch and value is False):
        return f"# leave out --{name}"
    return f"{shlex.quote('--' + name)} {shlex.quote(_bare(value))}"


def _yaml(nested: Mapping[str, Any]) -> list[str]:
    written = []
    for key, value in nested.items():
        is_section = isinstance(value, dict)
        written += [f"{key}:", *(f"  {line}" for line in _yaml(value))] if is_section else [f"{key}: {_scalar(value)}"]
    return written


def _scalar(value: Any) -> str:
    return json.dumps(value) if value in ("no", "off", "on", "yes") else yaml_value(value)


def _json(nested: Mapping[str, Any]) -> list[str]:
    return [json.dumps({key: value})[1:-1] for key, value in nested.items()]


def _toml(nested: Mapping[str, Any], table: str = "") -> list[str]:
    written = [f"{key} = {json.dumps(value)}" for key, value in nested.items() if not isinstance(value, dict)]
    written = [f"[{table}]", *written] if table and written else written
    for key, value in nested.items():
        written += _toml(value, f"{table}.{key}".lstrip(".")) if isinstance(value, dict) else []
    return written


_WRITERS = {"yaml": _yaml, "json": _json, "toml": _toml}
