"""The one builder of a JobSpec, which every reader fills in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from preflight.job.scope import Scope
from preflight.records.arguments import LibraryUse
from preflight.records.job import Job, Spelling
from preflight.records.machine import Machine
from preflight.records.settings import Note, Origin, Setting, Unmodelled
from preflight.records.source import Source
from preflight.records.spec import JobSpec, Rule


@dataclass
class JobBuilder:
    """Settings with their sources, and the way to write each one again.

    A subclass adds access to one kind of input, such as options or a config's keys. A copy made with
    `dataclasses.replace` fills in the same job.
    """

    program: str  # whose defaults apply: `torchrun`, `axolotl`
    scope: Scope
    settings: dict[str, Setting] = field(default_factory=dict)
    spellings: dict[str, Spelling] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    unmodelled: list[Unmodelled] = field(default_factory=list)
    library_uses: list[LibraryUse] = field(default_factory=list)
    unread: set[str] = field(default_factory=set)  # job keys that are given, but not so that we can tell their value
    doubts: list[str] = field(default_factory=list)  # the same for switches, which may bear on any key

    def source(self, name: str) -> Source:
        """Return the place of an option, a key or a variable of the input."""
        return self.scope.source(name)

    def value(self, key: str) -> Any:
        """Return what a job key holds so far, or None."""
        return self.settings[key].value if key in self.settings else None

    def put(self, key: str, value: Any, source: Source, origin: Origin = "stated") -> None:
        """Set a job key, over whatever it held."""
        self.settings[key] = Setting(value, origin, source)

    def state(self, key: str, value: Any, name: str, origin: Origin = "stated") -> None:
        """Set a job key from the part of the input that has this name."""
        self.put(key, value, self.source(name), origin)

    def assume(self, key: str, value: Any, why: str = "", origin: Origin = "framework") -> None:
        """Set what the program does where the input is silent."""
        if key not in self.settings and key not in self.unread:
            self.put(key, value, Source("default", why or f"{self.program}'s default"), origin)

    def assume_all(self, values: Mapping[str, Any]) -> None:
        """Set several of the program's defaults."""
        for key, value in values.items():
            self.assume(key, value)

    def leave_out(self, part: Unmodelled, when: object) -> None:
        """Record a part of the job that the formulas do not cover, if it is there."""
        if when:
            self.unmodelled.append(part)

    def revise(self, key: str, settle: Callable[[Job, Machine], Any]) -> None:
        """Let the whole job and the machine change the value read so far, unless another source replaces it."""
        own = self.settings.get(key)

        def rule(job: Job, machine: Machine) -> dict[str, Setting]:
            current = job.settings.get(key)
            if not own or not current or current.source != own.source:
                return {}
            return {key: current._replace(value=settle(job, machine))}

        self.rules.append(rule)

    def cannot_change(self, *keys: str) -> None:
        """Say that the program takes no other value for these keys, so that no fix offers one."""
        for key in keys:
            self.spellings[key] = lambda value, job: None

    def spec(self, **fields: Any) -> JobSpec:
        """Return what was read. `fields` are further ones of the JobSpec."""
        spec = JobSpec(
            dict(self.settings),
            spellings=dict(self.spellings),
            rules=tuple(self.rules),
            notes=tuple(dict.fromkeys(self.notes)),
            unmodelled=tuple(dict.fromkeys(self.unmodelled)),
            library_uses=tuple(self.library_uses),
            **fields,
        )
        return in_doubt(spec) if self.doubts else spec


def in_doubt(spec: JobSpec) -> JobSpec:
    """Make a program's defaults uncertain, because a file or an argument that we cannot see may replace them."""
    settings = dict(spec.settings)
    for key, setting in spec.settings.items():
        if setting.origin == "framework":
            settings[key] = setting._replace(origin="default")
    return replace(spec, settings=settings)
