"""OmegaConf's `${...}` references. No resolver of the user's is run, and a failed lookup loses one value."""

import os
import re
from collections.abc import Callable
from typing import Any

MAX_LOOKUPS = 200  # for one value; this also ends cycles
MAX_LENGTH = 4096

UNKNOWN = object()  # `???`, `$VAR`, `<PLACEHOLDER>`, `{{ template }}`, or a reference that leads nowhere


class _Unresolved(Exception):
    """Only the run can tell the value."""


def interpolate(value: Any, name: str, written: Callable[[str], Any]) -> Any:
    """`value` stands at the dotted `name`. `written` gives any other name's value, or raises KeyError."""
    if not isinstance(value, str):
        return value
    try:
        value = _Resolver(written).value(value, name) if "${" in value else value
    except _Unresolved:
        return UNKNOWN
    is_placeholder = isinstance(value, str) and re.search(r"^\?\?\?$|\$[A-Za-z_{(]|<[\w .-]{1,80}>|\{\{", value)
    return UNKNOWN if is_placeholder else value


class _Resolver:
    def __init__(self, written: Callable[[str], Any]) -> None:
        self._written = written
        self._lookups = 0

    def value(self, text: Any, name: str) -> Any:
        while isinstance(text, str) and "${" in text:
            self._lookups += 1
            innermost = len(text) <= MAX_LENGTH and re.search(r"\$\{([^${}]*)\}", text)
            if not innermost or self._lookups > MAX_LOOKUPS:
                raise _Unresolved
            found = self._lookup(innermost[1].strip(), name)
            if innermost[0] == text:
                return found
            if isinstance(found, list | dict) or found == "???":
                raise _Unresolved
            text = f"{text[: innermost.start()]}{found}{text[innermost.end() :]}"
        return text

    def _lookup(self, reference: str, name: str) -> Any:
        resolver, colon, arguments = reference.partition(":")
        first, *fallback = (argument.strip().strip("'\"") for argument in arguments.split(",", 1))
        try:
            if not colon:
                return self._follow(reference, name)
            if resolver in ("oc.env", "env"):
                return os.environ[first]
            if resolver == "oc.select":
                return self._follow(first, name)
        except (KeyError, UnicodeError):
            if fallback:
                return fallback[0]
        if resolver == "oc.decode":
            return first
        if reference == "hydra:runtime.cwd":
            return "."
        raise _Unresolved

    def _follow(self, reference: str, name: str) -> Any:
        """Each leading dot goes up one level from `name`."""
        target = reference.lstrip(".")
        if levels := len(reference) - len(target):
            target = ".".join([*name.split(".")[:-levels], target])
        return self.value(self._written(target), target)
