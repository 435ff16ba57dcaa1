"""Plain `python`. The number of ranks stays open, as a script may start its own."""

import os
import re
from collections.abc import Sequence

from preflight.job.commands.launchers.builder import LauncherReading, launcher_builder
from preflight.job.scope import Scope


def is_interpreter(word: str) -> bool:
    """Say whether a word names a Python, such as `python3.12`."""
    return re.fullmatch(r"python[\d.]*t?(\.exe)?", os.path.basename(word)) is not None


def without_options(words: Sequence[str]) -> tuple[str, ...]:
    """Return Python's arguments from the script, `-m` or `-c` on."""
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] != "-":
        word = words[at]
        if entry := re.fullmatch(r"-[bBdEiIOPqRsSuvx]*([mc])(.*)", word, re.DOTALL):
            return (f"-{entry[1]}", *filter(None, [entry[2]]), *words[at + 1 :])
        at += 2 if re.fullmatch(r"-[a-zA-Z]?[WX]|--check-hash-based-pycs", word) else 1
    return tuple(words[at:])


def read(words: Sequence[str], scope: Scope) -> LauncherReading:
    """Read the words after `python`."""
    return LauncherReading(launcher_builder("none", scope).spec(), without_options(words))
