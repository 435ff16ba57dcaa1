"""A JobSpec while a dialect fills it in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from preflight.inputs import scalars
from preflight.job.dialects.toolkit.interpolation import UNKNOWN
from preflight.job.dialects.toolkit.lines import lines
from preflight.job.dialects.toolkit.tree import Tree
from preflight.job.values import parse_value
from preflight.records.job import Job
from preflight.records.keys import KEYS
from preflight.records.machine import Machine
from preflight.records.source import Source
from preflight.records.spec import JobSpec, Note, Origin, Rule, Setting, Spelling, Unmodelled

T = TypeVar("T")

Table = Mapping[str, tuple[str, Any]]  # job key: (the framework's names for it, its default or None)
Changes = Mapping[str, Any]  # values of the framework's own keys; None removes one


@dataclass
class Draft:
    tree: Tree
    framework: str
    settings: dict[str, Setting] = field(default_factory=dict)
    spellings: dict[str, Spelling] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    unmodelled: list[Unmodelled] = field(default_factory=list)
    unread: set[str] = field(default_factory=set)  # job keys that the file gives, but not so that we can tell
    doubts: list[str] = field(default_factory=list)  # the same for switches, which may bear on any key

    def on(self, tree: Tree) -> Draft:
        """The same draft, reading from a section or from another file."""
        return replace(self, tree=tree)

    def spec(self, source: str) -> JobSpec:
        settings = {
            key: setting._replace(origin="default") if self.doubts and setting.origin == "framework" else setting
            for key, setting in self.settings.items()
        }
        stated = [key for key, setting in settings.items() if setting.origin == "stated"]
        return JobSpec(
            settings,
            sources=(Source("config", source),),
            spellings=dict.fromkeys(stated, _in_words_only) | self.spellings,
            rules=tuple(self.rules),
            notes=tuple(dict.fromkeys(self.notes)),
            unmodelled=tuple(dict.fromkeys(self.unmodelled)),
        )

    # The framework's keys

    def _parsed(self, name: str, parse: Callable[[Any], T], key: str | None = None) -> T | None:
        written = self.tree.get(name)
        if written is None:
            return None
        try:
            if written is not UNKNOWN:
                return parse(written)
            problem = "is not known before the run"
            is_needed = key and (key == "model.path" or KEYS[key].kind != "path")
            fix = f"give it with --set {key}=VALUE" if is_needed else ""
        except ValueError as error:
            if is_auto(written):
                return None
            problem, fix = f"is {scalars.shown(written)}, so it was not read", f"write {error}"
        if key != "train.output_dir":
            self.notes.append(Note(f"{self.tree.source(name)} {problem}", fix, key or ""))
        if not key:
            self.doubts.append(name)
        return None

    def switch(self, name: str) -> bool | None:
        """None where it is absent or `auto`."""
        return self._parsed(name, scalars.boolean)

    def first_on(self, *names: str) -> str | None:
        return next((name for name in names if self.switch(name)), None)

    def number(self, name: str) -> int | None:
        return self._parsed(name, lambda written: scalars.integer(written, least=-1))

    def text(self, name: str) -> str:
        """A list's items are joined by spaces."""
        return self._parsed(name, _text) or ""

    def word(self, name: str) -> str:
        return self.text(name).lower()

    # Job keys

    def value(self, key: str) -> Any:
        return self.settings[key].value if key in self.settings else None

    def read_table(self, table: Table) -> None:
        """Keys that the framework writes as we do, but under other names. Fixes use those names."""
        for key, (names, default) in table.items():
            self.read(key, *names.split(), default=default)
            self.spell_as(key, self.tree.first(*names.split()) or names.split()[0])

    def read(
        self,
        key: str,
        *names: str,
        default: Any = None,
        convert: Callable[[Any], Any] = lambda written: written,
        origin: Origin = "stated",
    ) -> None:
        """`convert` turns their value into ours, or into None if it says nothing; ValueError says what it expects."""

        def parse(written: Any) -> Any:
            converted = convert(written)
            if KEYS[key].kind == "path" and isinstance(converted, bool):
                raise ValueError("a path")
            return None if converted is None else parse_value(key, converted)

        if name := self.tree.first(*names):
            if (value := self._parsed(name, parse, key)) is None:
                self.unread.add(key)
            else:
                self.state(key, value, name, origin)
        elif default is not None:
            self.assume(key, default)

    def state(self, key: str, value: Any, name: str, origin: Origin = "stated") -> None:
        self.settings[key] = Setting(value, origin, self.tree.source(name))

    def assume(self, key: str, value: Any, why: str = "", origin: Origin = "framework") -> None:
        """What the framework does when the file is silent."""
        if key not in self.settings and key not in self.unread:
            self.settings[key] = Setting(value, origin, Source("default", why or f"{self.framework}'s default"))

    def assume_all(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            self.assume(key, value)

    def state_if_on(self, key: str, value: Any, *switches: str) -> bool:
        if name := self.first_on(*switches):
            self.state(key, value, name)
        return bool(name)

    def leave_out(self, part: Unmodelled, when: object) -> None:
        if when:
            self.unmodelled.append(part)

    def revise(self, key: str, settle: Callable[[Job, Machine], Any]) -> None:
        """Lets the whole job and the machine change the value read so far, unless another source replaces it."""
        own = self.settings.get(key)

        def rule(job: Job, machine: Machine) -> dict[str, Setting]:
            current = job.settings.get(key)
            if not own or not current or current.source != own.source:
                return {}
            return {key: current._replace(value=settle(job, machine))}

        self.rules.append(rule)

    # Fixes

    def spell(self, key: str, changes: Callable[[Any, Job], Changes | str | None]) -> None:
        """`changes` gives their keys' new values, or a finished line, or None where the framework cannot do it."""
        tree = self.tree

        def spelling(value: Any, job: Job) -> str | None:
            found = changes(value, job)
            return found if found is None or isinstance(found, str) else lines(tree, found)

        self.spellings[key] = spelling

    def spell_as(self, key: str, name: str, words: Mapping[Any, Any] | None = None) -> None:
        """One key of theirs, which takes our value or its translation in `words`."""
        if words is None:
            self.spell(key, lambda value, _: {name: value})
        else:
            self.spell_choices(key, {value: {name: word} for value, word in words.items()})

    def spell_choices(self, key: str, choices: Mapping[Any, Changes | str]) -> None:
        """The framework cannot do a value that is left out."""
        self.spell(key, lambda value, _: choices.get(value))

    def spell_shared_batch(self, name: str) -> None:
        """Accumulation has no key: it follows from the global batch that `name` holds."""
        before = self.value("train.global_batch_size")

        def changes(steps: int, job: Job) -> Changes:
            after = steps * (job.train.batch_size or 1) * job.world_size
            return {} if after == before else {name: after}

        self.spell("train.grad_accum", changes)

    def cannot_change(self, *keys: str) -> None:
        for key in keys:
            self.spell_choices(key, {})

    def does_not_train(self, purpose: str) -> None:
        text = f"{self.tree.file} is not a training config: it is {self.framework}'s for {purpose}"
        self.notes.append(Note(text, "pass the config that you train with"))


def _in_words_only(value: Any, job: Job) -> str:
    """Our own name for a key would mean nothing in their file."""
    return ""


def is_auto(written: Any) -> bool:
    return isinstance(written, str) and written.strip().lower() == "auto"


def _text(written: Any) -> str:
    return " ".join(map(scalars.text, written if isinstance(written, list) else [written])).strip()
