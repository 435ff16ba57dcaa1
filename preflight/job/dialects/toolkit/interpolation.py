"""OmegaConf's `${...}` references, and HyperPyYAML's.

No resolver of the user's is run, and a failed lookup loses one value.
"""

import re
from collections.abc import Callable
from typing import Any

from preflight.inputs.yaml_reader import ARITHMETIC

MAX_LOOKUPS = 200  # for one value; this also ends cycles
MAX_LENGTH = 4096

UNKNOWN = object()  # `???`, `$VAR`, `<PLACEHOLDER>`, `{{ template }}`, or a reference that leads nowhere


class _Unresolved(Exception):
    """Only the run can tell the value."""


def interpolate(value: Any, name: str, written: Callable[[str], Any], variable: Callable[[str], str | None]) -> Any:
    """Follow the references in the value of `name`. `written` gives any other name's value, or raises KeyError."""
    if not isinstance(value, str):
        return value
    try:
        value = _Resolver(written, variable).value(value, name) if "${" in value else value
    except _Unresolved:
        return UNKNOWN
    is_placeholder = isinstance(value, str) and re.search(r"^\?\?\?$|\$[\w{(@]|<[\w .-]{1,80}>|\{\{", value)
    return UNKNOWN if is_placeholder else value


class _Resolver:
    def __init__(self, written: Callable[[str], Any], variable: Callable[[str], str | None]) -> None:
        self._written = written
        self._variable = variable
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
                return self._of_environment(first)
            if resolver == "oc.select":
                return self._follow(first, name)
        except KeyError:
            if fallback:
                return fallback[0]
        return _computed(resolver, arguments.strip().strip("'\""))

    def _of_environment(self, name: str) -> str:
        value = self._variable(name)
        if value is None:
            raise KeyError(name)
        return value

    def _follow(self, reference: str, name: str) -> Any:
        """Each leading dot goes up one level from `name`."""
        target = reference.lstrip(".")
        if levels := len(reference) - len(target):
            target = ".".join([*name.split(".")[:-levels], target])
        return self.value(self._written(target), target)


def _computed(resolver: str, argument: str) -> Any:
    """Resolvers that look nothing up. `eval` is no part of OmegaConf, but its manual shows how to register it."""
    if resolver == "oc.decode":
        return argument
    if (resolver, argument) == ("hydra", "runtime.cwd"):
        return "."
    if resolver in (ARITHMETIC, "eval"):
        from preflight.inputs.python_reader import calculate

        if (number := calculate(argument)) is not None:
            return number
    if resolver == ARITHMETIC:  # `!ref <folder>/<name>` is a path
        return argument
    raise _Unresolved
