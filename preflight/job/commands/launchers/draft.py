"""What every launcher and manifest reader fills in."""

from collections.abc import Callable
from typing import Any, NamedTuple

from preflight.inputs.scalars import shown
from preflight.job.commands.launchers.options import Option
from preflight.job.scope import Scope, is_unresolved
from preflight.job.values import parse_value
from preflight.records.source import Source
from preflight.records.spec import JobSpec, Note, Origin, Setting, Spelling

DEFAULT_PORT = 29500  # torch's, which every launcher follows
FREE_PORT = 0


class Launch(NamedTuple):
    """What a launcher makes of its words."""

    spec: JobSpec
    program: tuple[str, ...]  # one rank's arguments to Python: the script, or `-m` and a module, then their own
    uses_python: bool = True  # False: `program` starts with an executable
    local_rank_flag: str | None = None  # put before the script's own arguments, as `FLAG=N`


class Draft:
    """Settings with their sources, and the way to write each one again."""

    def __init__(self, name: str, scope: Scope) -> None:
        self.name = name
        self.scope = scope
        self.settings: dict[str, Setting] = {}
        self.spellings: dict[str, Spelling] = {}
        self.notes: list[Note] = []

    def put(self, key: str, value: Any, what: str, origin: Origin = "stated") -> None:
        self.settings[key] = Setting(value, origin, self.scope.source(what))

    def assume(self, key: str, value: Any) -> None:
        """The program's own default."""
        self.settings.setdefault(key, Setting(value, "framework", Source("default", f"{self.name}'s default")))

    def spell(self, key: str, lead: str, written: Callable[[Any], object] = str) -> None:
        self.spellings[key] = lambda value, job: Option("", lead).line(written(value))

    def state(self, key: str, option: Option | None, convert: Callable[[str], Any] = str) -> bool:
        """Whether the option gave a value. `convert` raises ValueError with what it expected."""
        if option is None:
            return False
        self.spell(key, option.lead)
        what = self.what(option)
        if is_unresolved(option.value):
            self.unknown(key, f"{what} is {shown(option.value)}")
            return False
        try:
            self.put(key, parse_value(key, convert(option.value)), what)
        except ValueError as error:
            self.notes.append(Note(self.scope.located(f"{what} is {shown(option.value)}"), f"write {error}", key))
            return False
        return True

    def what(self, option: Option) -> str:
        return f"{self.name} {option.name}" if option.name.startswith("-") else option.name

    def unknown(self, key: str, why: str) -> None:
        """A value that only the run will know. It is worth a warning where the estimates hang on it."""
        if key == "launch.nproc":
            self.put(key, "auto", why, "guessed")
            self.notes.append(Note(self.scope.located(f"{why}, so the ranks are a guess"), "pass --nproc N", key))
        elif key == "launch.nnodes" or key.startswith("resources."):
            self.notes.append(Note(self.scope.located(f"{why}, which is not known yet"), f"pass --set {key}=...", key))

    def spec(self, **fields: Any) -> JobSpec:
        return JobSpec(self.settings, spellings=self.spellings, notes=tuple(self.notes), **fields)


def launcher_draft(name: str, scope: Scope) -> Draft:
    draft = Draft(name, scope)
    draft.put("launch.launcher", name, "the launch command")
    return draft


def program_of(rest: tuple[str, ...], is_module: bool) -> tuple[str, ...]:
    return ("-m", *rest) if is_module and rest else rest
