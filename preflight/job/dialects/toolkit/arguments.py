"""A command's flags and overrides, and its script's defaults, as entries of a tree."""

import os
import re
from collections.abc import Iterable
from typing import Any

from preflight.inputs.yaml_reader import read_yaml
from preflight.job.dialects.toolkit.tree import Entry, entries_of
from preflight.job.invocation import Invocation, plain_name
from preflight.job.scope import Scope, is_unresolved

COMMAND = "the command"  # where an override stands, when no program is named

_SHORT_FLAGS = {"b": "batch_size", "j": "workers", "a": "arch"}  # as in torchvision's and timm's scripts
_NAMES_A_CONFIG = r"(job\.)?(config|cfg)(_\w+)?|[a-z]|base|c[npd]"


def place_of(call: Invocation, scope: Scope) -> str:
    """Return what a source calls the command: `run.sh: train.py`."""
    return scope.located(os.path.basename(call.program) or COMMAND)


def command_entries(call: Invocation, scope: Scope) -> dict[str, Entry]:
    """Return the flags and the overrides, without the flags that only name a config."""
    place = place_of(call, scope)
    entries: dict[str, Entry] = {}
    for flag, words in call.flags.items():
        values = [typed(word) for word in words]
        if flag in _SHORT_FLAGS and values and isinstance(values[-1], int) != (flag == "a"):
            entries[_SHORT_FLAGS[flag]] = Entry(values[-1], (_SHORT_FLAGS[flag],), place, "flag")
        elif re.fullmatch(_NAMES_A_CONFIG, plain_name(flag)):
            continue
        elif values:
            entries |= entries_of({flag: values[0] if len(values) == 1 else values}, place, form="flag")
        else:
            entries |= entries_of({flag: True}, place, form="switch")
    return entries | overrides_of(call.overrides, place)


def overrides_of(words: Iterable[str], place: str = COMMAND) -> dict[str, Entry]:
    """Return `key=value` words, with Hydra's `+key=value` and `~key`."""
    entries: dict[str, Entry] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if word.startswith("~") or equals:
            value = None if word.startswith("~") else typed(text)
            *parents, last = name.lstrip("+~-").split(".")
            entries |= entries_of({last: value}, place, tuple(parents), "word")
    return entries


def script_defaults(call: Invocation) -> dict[str, Entry]:
    """Return the defaults of the script's own parser."""
    defaults = {name: value for name, value in call.defaults.items() if value is not None}
    defaults = {name: list(value) if isinstance(value, tuple) else value for name, value in defaults.items()}
    return entries_of(defaults, os.path.basename(call.program), form="script")


def typed(text: str) -> Any:
    """Return the value that a word of a command spells."""
    if is_unresolved(text):
        return text
    try:
        return next(iter(read_yaml(text)[0]), None)
    except ValueError:
        return text
