"""Changes of a config's own keys, written as the user's file or command would hold them."""

import json
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from preflight.inputs.yaml_reader import yaml_value
from preflight.job.dialects.toolkit.tree import Entry, Tree

# `--name true`, `--name`, `name=true`, and Hydra's `++name=true` for a key that its config may lack.
COMMAND_SYNTAXES = ("flag", "switch", "word", "hydra")


def lines(tree: Tree, changes: Mapping[str, Any]) -> str:
    """Return the text that gives each key its value. None removes a key."""
    nested: dict[str, Any] = {}
    words = []
    for name, value in changes.items():
        entry = tree.entry(name)
        parts = entry.parts if entry else tuple(tree.whole_name(name).split("."))
        syntax = _syntax(tree, entry)
        if value is None and not tree.has(name):
            continue
        if value is None or syntax in COMMAND_SYNTAXES:
            words.append(_word(".".join(parts), value, syntax, is_new=entry is None))
        elif any(part.isdigit() for part in parts):  # a mapping could not stand for one item of a list
            words.append(f"# set {'.'.join(parts)} to {_bare(value)} in {entry.file if entry else tree.file}")
        else:
            _insert(nested, parts, value)
    in_file = _WRITERS[tree.syntax](nested) if nested else []
    if in_file and tree.is_referenced:
        in_file.insert(0, f"# in {tree.file}")
    return "\n".join(in_file + words)


def _syntax(tree: Tree, entry: Entry | None) -> str:
    """A key is changed where it stands, since the command would override a line in the file."""
    if entry and entry.is_from_command:
        return entry.form
    is_bare_switch = entry is not None and entry.form == "script" and entry.value is False and not _takes_values(tree)
    return "switch" if tree.syntax == "flag" and is_bare_switch else tree.syntax


def _takes_values(tree: Tree) -> bool:
    """Whether the command shows that the script's switches take `true` and `false`, as transformers' do."""
    return any(entry.form == "flag" and isinstance(entry.value, bool) for entry in tree.entries.values())


def _word(name: str, value: Any, syntax: str, is_new: bool) -> str:
    if syntax not in ("flag", "switch"):
        lead = "++" if is_new and syntax == "hydra" else ""
        return f"# remove {name}" if value is None else shlex.quote(f"{lead}{name}={_bare(value)}")
    flag = shlex.quote(f"--{name}")
    if value is None or (syntax == "switch" and value is False):
        return f"# leave out {flag}"
    if syntax == "switch" and value is True:
        return flag
    return shlex.join([f"--{name}", *map(_bare, value if isinstance(value, list) else [value])])


def _insert(nested: dict[str, Any], parts: tuple[str, ...], value: Any) -> None:
    for part in parts[:-1]:
        if not isinstance(nested.get(part), dict):
            nested[part] = {}
        nested = nested[part]
    nested[parts[-1]] = value


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _yaml(nested: Mapping[str, Any]) -> list[str]:
    written = []
    for key, value in nested.items():
        if isinstance(value, dict):
            written += [f"{key}:", *(f"  {line}" for line in _yaml(value))]
        else:
            written.append(f"{key}: {yaml_value(value)}")
    return written


def _json(nested: Mapping[str, Any]) -> list[str]:
    return [json.dumps({key: value})[1:-1] for key, value in nested.items()]


def _toml(nested: Mapping[str, Any], table: str = "") -> list[str]:
    written = [f"{key} = {json.dumps(value)}" for key, value in nested.items() if not isinstance(value, dict)]
    if table and written:
        written.insert(0, f"[{table}]")
    for key, value in nested.items():
        if isinstance(value, dict):
            written += _toml(value, f"{table}.{key}".lstrip("."))
    return written


def _ini(nested: Mapping[str, Any]) -> list[str]:
    return [line.replace('"', "") for line in _toml(nested)]


def _python(nested: Mapping[str, Any]) -> list[str]:
    return [f"{key} = {_expression(value)}" for key, value in nested.items()]


def _expression(value: Any) -> str:
    if isinstance(value, dict):
        return "dict(" + ", ".join(f"{key}={_expression(inner)}" for key, inner in value.items()) + ")"
    return repr(value)


_WRITERS: dict[str, Callable[[Mapping[str, Any]], list[str]]] = {
    "yaml": _yaml,
    "json": _json,
    "toml": _toml,
    "ini": _ini,
    "python": _python,
}
