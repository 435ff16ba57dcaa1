"""A config's values by dotted name, each knowing where it was written."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from preflight.inputs.scalars import is_empty
from preflight.inputs.yaml_reader import read_yaml
from preflight.job.dialects.toolkit.interpolation import interpolate
from preflight.records.errors import InputError
from preflight.records.source import Source

MAX_KEYS = 20_000
MAX_NAME_PARTS = 24
MAX_NAME_LENGTH = 300  # a longer or deeper dotted name is data, not a setting
COMMAND = "the command"  # the `file` of an override


class Entry(NamedTuple):
    value: Any
    parts: tuple[str, ...]  # the keys that lead to it, as they were written
    file: str


def normal(name: str) -> str:
    """Letter case and dashes do not count, nor does jsonargparse's `init_args`, which its flags may leave out."""
    return name.strip().lower().replace("-", "_").replace("init_args.", "")


def entries_of(data: Mapping[str, Any], file: str, parts: tuple[str, ...] = ()) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for count, entry in enumerate(_leaves(data, file, parts, 0)):
        if count == MAX_KEYS:
            raise InputError(f"{file}: this is not a training config: it holds over {MAX_KEYS:,} keys")
        if (name := normal(".".join(entry.parts))).count(".") < MAX_NAME_PARTS:
            entries[name] = entry
    return entries


def _leaves(data: Mapping[str, Any], file: str, parts: tuple[str, ...], length: int) -> Iterator[Entry]:
    for key, value in data.items():
        if length + len(key) > MAX_NAME_LENGTH:
            continue
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, file, (*parts, key), length + len(key) + 1)
        else:
            yield Entry(value, (*parts, key), file)


def overrides_of(words: Iterable[str]) -> dict[str, Entry]:
    """`key=value` words, with Hydra's `+key=value` and `~key`."""
    entries: dict[str, Entry] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if word.startswith("~") or equals:
            value = None if word.startswith("~") else typed(text)
            *parents, last = name.lstrip("+~-").split(".")
            entries |= entries_of({last: value}, COMMAND, tuple(parents))
    return entries


def typed(text: str) -> Any:
    """A word of a command as the value that it spells."""
    try:
        return next(iter(read_yaml(text)[0]), None)
    except ValueError:
        return text


def laid_over(earlier: Mapping[str, Entry], later: Mapping[str, Entry]) -> dict[str, Entry]:
    """Later values win, and a null removes the whole section of that name."""
    emptied = {name for name, entry in later.items() if entry.value is None}
    kept = {name: entry for name, entry in earlier.items() if not emptied or emptied.isdisjoint(_parents(name))}
    return kept | dict(later)


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


@dataclass(frozen=True)
class Tree:
    entries: Mapping[str, Entry]
    file: str
    syntax: str  # how a fix is written: yaml, json, toml, flag (`--key value`) or word (`key=value`)
    command_syntax: str = "flag"  # the same for a key that the command overrides
    is_referenced: bool = False  # another file names it, so a fix must say where it goes
    prefix: str = ""

    @cached_property
    def _sections(self) -> set[str]:
        return {parent for name in self.entries for parent in _parents(name)}

    def section(self, name: str) -> Tree:
        return replace(self, prefix=f"{self.prefix}{name}.") if name else self

    def names(self) -> list[str]:
        prefix = normal(self.prefix)
        return [name[len(prefix) :] for name in self.entries if name.startswith(prefix)]

    def entry(self, name: str) -> Entry | None:
        return self.entries.get(normal(self.prefix + name))

    def is_section(self, name: str) -> bool:
        return normal(self.prefix + name) in self._sections

    def has(self, *names: str) -> bool:
        """Whether any of them is a key, even an empty one."""
        return any(self.entry(name) or self.is_section(name) for name in names)

    def first(self, *names: str) -> str | None:
        """The first that holds a value, though one that the command overrides goes before all."""
        given = {name: entry for name in names if (entry := self.entry(name)) and self.get(name) is not None}
        return min(given, key=lambda name: given[name].file != COMMAND, default=None)

    def get(self, name: str) -> Any:
        """The value with its references followed: None if there is none, UNKNOWN if only the run can tell."""
        entry = self.entry(name)
        value = entry and interpolate(entry.value, normal(self.prefix + name), self._written)
        is_null = is_empty(value) or value in ({}, [], "None", "null")
        return None if is_null else value

    def _written(self, name: str) -> Any:
        return self.entries[normal(name)].value

    def source(self, name: str) -> Source:
        """`train.yaml: data.batch_size`"""
        entry = self.entry(name) or Entry(None, (self.prefix + name,), self.file)
        written = ".".join(entry.parts)
        if self.syntax == "flag":
            return Source("command", f"--{written}", entry.file)
        return Source("command" if entry.file == COMMAND else "config", written, entry.file)
