"""A config's values by dotted name, each knowing where it was written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from preflight.inputs.scalars import is_empty
from preflight.job.dialects.toolkit.interpolation import interpolate
from preflight.job.invocation import Invocation
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.record import record
from preflight.records.source import Source

MAX_KEYS = 20_000
MAX_SECTION_KEYS = 1000  # a larger section is a table of data, such as the names of classes
MAX_LIST_SECTIONS = 16  # items of one list whose keys are read
MAX_NAME_PARTS = 24
MAX_NAME_LENGTH = 300  # a longer or deeper dotted name is data, not a setting

# In a file; as `--name value`, `--name` or `name=value` in the command; or as the default in the script's parser.
Form = Literal["file", "flag", "switch", "word", "script"]
COMMAND_FORMS = ("flag", "switch", "word")


class Entry(NamedTuple):
    """One value, as it was written."""

    value: Any
    parts: tuple[str, ...]  # the keys that lead to it
    file: str
    form: Form = "file"

    @property
    def is_from_command(self) -> bool:
        """Whether a flag or an override gives it."""
        return self.form in COMMAND_FORMS

    @property
    def precedence(self) -> int:
        """Lowest for the layer that wins: the command, then a file, then the script's default."""
        if self.is_from_command:
            return 0
        return 2 if self.form == "script" else 1


def normal(name: str) -> str:
    """Return a name without letter case, dashes or jsonargparse's `init_args`, which its flags may leave out."""
    return name.strip().lower().replace("-", "_").replace("init_args.", "")


def entries_of(
    data: Mapping[str, Any], file: str, parts: tuple[str, ...] = (), form: Form = "file"
) -> dict[str, Entry]:
    """Flatten nested sections. A list is one entry, and the sections in it are also named by their index."""
    entries: dict[str, Entry] = {}
    for count, (keys, value) in enumerate(_leaves(data, parts, 0)):
        if count == MAX_KEYS:
            raise InputError(f"{file}: this is not a training config: it holds over {MAX_KEYS:,} keys")
        name = normal(".".join(keys))
        if name.count(".") < MAX_NAME_PARTS:
            entries[name] = Entry(value, keys, file, form)
    return entries


def _leaves(data: Mapping[str, Any], parts: tuple[str, ...], length: int) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in data.items():
        inner_length = length + len(key) + 1
        if inner_length > MAX_NAME_LENGTH:
            continue
        if isinstance(value, Mapping) and len(value) > MAX_SECTION_KEYS:
            value = list(value.values())
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, (*parts, key), inner_length)
            continue
        yield (*parts, key), value
        if isinstance(value, list):
            sections = {str(at): item for at, item in enumerate(value[:MAX_LIST_SECTIONS]) if isinstance(item, Mapping)}
            yield from _leaves(sections, (*parts, key), inner_length)


def laid_over(earlier: Mapping[str, Entry], later: Mapping[str, Entry]) -> dict[str, Entry]:
    """Merge two layers. Later values win; a null, a list or mmengine's `_delete_` replaces a whole section."""
    replaced = {name for name, entry in later.items() if entry.value is None or isinstance(entry.value, list)}
    replaced |= {name.removesuffix("._delete_") for name in later if name.endswith("._delete_")}
    kept = {name: entry for name, entry in earlier.items() if not replaced or replaced.isdisjoint(_parents(name))}
    return kept | dict(later)


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


@record
class Tree:
    """The keys of a config with the command's laid over them, and the script's defaults under them."""

    entries: Mapping[str, Entry]
    file: str  # or the program, where the command holds the whole config
    syntax: str  # how a new key is written: a file's format, or one of `lines.COMMAND_SYNTAXES`
    scope: Scope = field(default_factory=Scope)
    call: Invocation = field(default_factory=lambda: Invocation(program=""))
    defaults: Mapping[str, Entry] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # what this release calls the keys that a reader asks for
    is_referenced: bool = False  # another file names it, so a fix must say where it goes
    prefix: str = ""

    @cached_property
    def _sections(self) -> set[str]:
        return {parent for name in self.entries for parent in _parents(name)}

    @property
    def is_file(self) -> bool:
        """Whether a file holds any of it, and not the command alone."""
        return any(entry.form == "file" for entry in self.entries.values())

    def section(self, name: str) -> Tree:
        """Return the same tree with names that start inside a section."""
        return replace(self, prefix=f"{self.prefix}{name}.") if name else self

    def whole_name(self, name: str) -> str:
        """Return a key's name from the top of the config."""
        return self.aliases.get(self.prefix + name, self.prefix + name)

    def names(self) -> list[str]:
        """Return the names in this section, the script's defaults last."""
        prefix = normal(self.prefix)
        return [name[len(prefix) :] for name in {**self.entries, **self.defaults} if name.startswith(prefix)]

    def entry(self, name: str) -> Entry | None:
        """Return what is written under a name, or else the script's default."""
        whole = normal(self.whole_name(name))
        return self.entries.get(whole) or self.defaults.get(whole)

    def is_section(self, name: str) -> bool:
        """Say whether keys stand under this name."""
        return normal(self.whole_name(name)) in self._sections

    def has(self, *names: str) -> bool:
        """Say whether the user wrote any of these keys, even an empty one."""
        return any(normal(self.whole_name(name)) in self.entries or self.is_section(name) for name in names)

    def first(self, *names: str) -> str | None:
        """Return the first name that holds a value, in the layer that wins."""
        given = {name: entry for name in names if (entry := self.entry(name)) and self.get(name) is not None}
        return min(given, key=lambda name: given[name].precedence, default=None)

    def get(self, name: str) -> Any:
        """Return a value with its references followed: None if there is none, UNKNOWN if only the run can tell."""
        entry = self.entry(name)
        if entry is None:
            return None
        value = interpolate(entry.value, normal(self.whole_name(name)), self._written, self.scope.variable)
        is_null = is_empty(value) or value in ({}, [], "None", "null")
        return None if is_null else value

    def _written(self, name: str) -> Any:
        return self.entries[normal(name)].value

    def source(self, name: str) -> Source:
        """Return where a key is written, or would be."""
        entry = self.entry(name)
        if entry is None:
            return Source("config" if self.is_file else "command", self.whole_name(name), self.file)
        written = ".".join(entry.parts)
        if entry.form == "file":
            return Source("config", written, entry.file)
        if entry.form == "script":
            return Source("script", written, entry.file)
        return Source("command", written if entry.form == "word" else f"--{written}", entry.file)
