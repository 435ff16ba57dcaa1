"""A manifest's fields, which may be missing or of any type."""

from typing import Any

from preflight.inputs import scalars
from preflight.job.commands.launchers.options import Option


def at(data: Any, *keys: str) -> Any:
    """Return the value under these keys, or None."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def mapping(data: Any, *keys: str) -> dict[str, Any]:
    """Return the mapping under these keys, or an empty one."""
    found = at(data, *keys)
    return found if isinstance(found, dict) else {}


def items(data: Any, *keys: str) -> list[Any]:
    """Return the list under these keys, or an empty one."""
    found = at(data, *keys)
    return found if isinstance(found, list) else []


def text(data: Any, *keys: str) -> str:
    """Return a scalar as text. A template's `{{ name }}`, which YAML reads as a mapping, stays unknown."""
    found = at(data, *keys)
    if isinstance(found, dict) and list(found.values()) == [None]:
        return "{{ ... }}"
    return scalars.text(found).replace("\0", "") if isinstance(found, str | int | float) else ""


def option(data: Any, *keys: str) -> Option | None:
    """Return a field that has a value, named by its path."""
    value = text(data, *keys).strip()
    return Option(value, ".".join(keys)) if value else None
