"""The job's builder, with access to a config's keys."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from preflight.inputs import scalars
from preflight.job.builder import JobBuilder
from preflight.job.dialects.toolkit.interpolation import UNKNOWN
from preflight.job.dialects.toolkit.lines import lines
from preflight.job.dialects.toolkit.tree import Tree
from preflight.job.scope import is_unresolved
from preflight.job.values import parse_value
from preflight.records.job import Job
from preflight.records.keys import KEYS
from preflight.records.settings import Note, Origin
from preflight.records.source import Source

T = TypeVar("T")

Table = Mapping[str, tuple[str, Any]]  # job key: (the framework's names for it, its default or None)
Changes = Mapping[str, Any]  # values of the framework's own keys; None removes one


@dataclass
class ConfigReader(JobBuilder):
    """Reads the framework's keys, fills in job keys, and records how a fix is written back."""

    tree: Tree = field(kw_only=True)
    fixed: set[str] = field(default_factory=set)  # job keys that no fix may change, whatever spells them later

    def on(self, tree: Tree) -> ConfigReader:
        """Return a reader of another file, which fills in the same job."""
        return replace(self, tree=tree)

    def section(self, name: str) -> ConfigReader:
        """Return a reader of one section, which fills in the same job."""
        return self.on(self.tree.section(name))

    def trial(self) -> ConfigReader:
        """Return a reader of the same keys whose settings and notes go nowhere."""
        return ConfigReader(self.program, self.scope, tree=self.tree)

    def quietly(self) -> ConfigReader:
        """Return a reader that fills in the same job, but passes over a value that it cannot read."""
        return ConfigReader(self.program, self.scope, self.settings, self.spellings, tree=self.tree)

    def source(self, name: str) -> Source:
        """Return where one of their keys is written."""
        return self.tree.source(name)

    def state(self, key: str, value: Any, name: str, origin: Origin = "stated") -> None:
        """Set a job key from one of theirs. What the user did not write is only the program's default."""
        source = self.source(name)
        self.put(key, value, source, "framework" if origin == "stated" and source.kind == "script" else origin)

    # The framework's keys

    def _parsed(self, name: str, parse: Callable[[Any], T], key: str = "") -> T | None:
        written = self.tree.get(name)
        if written is None:
            return None
        if written is UNKNOWN:
            is_needed = key == "model.path" or (key and KEYS[key].kind != "path")
            fix = f"give it with --set {key}=VALUE" if is_needed else ""
            self._not_read(name, Note("is not known before the run", fix, key, is_undecided=True))
            return None
        try:
            return parse(written)
        except ValueError as error:
            if not is_auto(written):
                self._not_read(name, Note(f"is {scalars.shown(written)}, so it was not read", f"write {error}", key))
            return None

    def _not_read(self, name: str, note: Note) -> None:
        source = self.source(name)
        is_written = source.kind != "script"  # a default such as -1 means something only to the script
        if is_written and note.key != "train.output_dir":
            self.notes.append(note._replace(text=f"{source} {note.text}"))
        if not note.key and (is_written or note.is_undecided):
            self.doubts.append(name)

    def _named(self, names: tuple[str, ...]) -> str:
        return self.tree.first(*names) or names[0]

    def switch(self, *names: str) -> bool | None:
        """Return the first of these keys as a boolean; None where it is absent or `auto`."""
        return self._parsed(self._named(names), scalars.boolean)

    def first_on(self, *names: str) -> str | None:
        """Return the name of the first switch that is on."""
        return next((name for name in names if self.switch(name)), None)

    def number(self, *names: str) -> int | None:
        """Return the first of these keys as a whole number, -1 or more."""
        return self._parsed(self._named(names), lambda written: scalars.integer(written, least=-1))

    def count(self, *names: str) -> int:
        """Return the first of these keys as a whole number; 0 where it is absent or -1."""
        return max(self.number(*names) or 0, 0)

    def amount(self, *names: str) -> float | None:
        """Return the first of these keys as a number that may have a fraction."""
        return self._parsed(self._named(names), scalars.number)

    def text(self, *names: str) -> str:
        """Return the first of these keys as text. A list's items are joined by spaces."""
        return self._parsed(self._named(names), _text) or ""

    def word(self, *names: str) -> str:
        """Return the first of these keys as text in lower case."""
        return self.text(*names).lower()

    # Job keys

    def read_table(self, table: Table) -> None:
        """Read keys that the framework writes as we do, but under other names. Fixes use those names."""
        for key, (names, default) in table.items():
            self.read(key, *names.split(), default=default)
            self.spell_as(key, self._named(tuple(names.split())))

    def read(
        self,
        key: str,
        *names: str,
        default: Any = None,
        convert: Callable[[Any], Any] = lambda written: written,
        origin: Origin = "stated",
    ) -> None:
        """Read one job key.

        `convert` turns their value into ours, or into None if it says nothing. Its ValueError says what it expects.
        """

        def parse(written: Any) -> Any:
            converted = convert(written)
            if KEYS[key].kind == "path" and isinstance(converted, bool):
                raise ValueError("a path")
            return None if converted is None else parse_value(key, converted)

        name = self.tree.first(*names)
        if name is None:
            if default is not None:
                self.assume(key, default)
        elif (value := self._parsed(name, parse, key)) is not None:
            self.state(key, value, name, origin)
        else:
            self.unread.add(key)
            self._guess_unknown(key, name)

    def _guess_unknown(self, key: str, name: str) -> None:
        """`$MODELS/Qwen3-8B` still names its model, and a key that is given may not have our default."""
        entry = self.tree.entry(name)
        if not entry or self.tree.get(name) is not UNKNOWN:
            return
        last = posixpath.basename(str(entry.value).rstrip("/"))
        if key.startswith(("model.path", "models.")) and last != entry.value and not is_unresolved(last):
            self.state(key, last, name, "guessed")
        elif key == "launch.nproc":
            self.state(key, "auto", name, "guessed")
        elif KEYS[key].opt_in and KEYS[key].default is not None:
            self.state(key, KEYS[key].default, name, "guessed")

    def read_choice(self, key: str, names: str, choices: Mapping[str, Any], default: Any = None) -> None:
        """Read a key that takes one of their words. A fix uses the first word for each of our values."""

        def ours(written: Any) -> Any:
            word = scalars.text(written).strip().lower()
            with suppress(ValueError):
                word = str(scalars.integer(written))
            if word not in choices:
                raise ValueError("one of " + ", ".join(choices))
            return choices[word]

        self.read(key, *names.split(), default=default, convert=ours)
        theirs = {value: word for word, value in reversed(list(choices.items()))}
        self.spell_as(key, self._named(tuple(names.split())), theirs)

    def state_if_on(self, key: str, value: Any, *switches: str) -> bool:
        """Set a job key if any of the switches is on, and say whether one is."""
        if name := self.first_on(*switches):
            self.state(key, value, name)
        return bool(name)

    def require(self, package: str, name: str) -> None:
        """Record a package that the job imports because of the key `name`."""
        self.state("requires.packages", tuple(dict.fromkeys((*(self.value("requires.packages") or ()), package))), name)

    def require_if_on(self, packages: Mapping[str, str]) -> None:
        """Record the package of each switch that is on."""
        for name, package in packages.items():
            if self.switch(name):
                self.require(package, name)

    def does_not_train(self, purpose: str) -> None:
        """Tell the user that the file is the framework's, but for something else."""
        text = f"{self.tree.file} is not a training config: it is {self.program}'s for {purpose}"
        self.notes.append(Note(text, "pass the config that you train with"))

    # Fixes

    def spell(self, key: str, changes: Callable[[Any, Job], Changes | str | None]) -> None:
        """Say how a fix is written: as their keys' new values, as a finished line, or None where it cannot be."""
        tree = self.tree

        def spelling(value: Any, job: Job) -> str | None:
            found = changes(value, job)
            return found if found is None or isinstance(found, str) else lines(tree, found)

        self.spellings[key] = spelling

    def spell_as(self, key: str, name: str, words: Mapping[Any, Any] | None = None) -> None:
        """Write a fix as one key of theirs, which takes our value or its translation in `words`."""
        if words is None:
            self.spell(key, lambda value, _: {name: value})
        else:
            self.spell_choices(key, {value: {name: word} for value, word in words.items()})

    def spell_choices(self, key: str, choices: Mapping[Any, Changes | str]) -> None:
        """Write a fix from a table. The framework cannot do a value that is left out."""
        self.spell(key, lambda value, _: choices.get(value))

    def turning_off(self, *switches: str) -> dict[str, bool]:
        """Return the changes that turn off those of the switches that are on."""
        return {name: False for name in switches if self.trial().switch(name)}


def is_auto(written: Any) -> bool:
    """Say whether a value is left to the framework."""
    return isinstance(written, str) and written.strip().lower() == "auto"


def _text(written: Any) -> str:
    return " ".join(map(scalars.text, written if isinstance(written, list) else [written])).strip()
