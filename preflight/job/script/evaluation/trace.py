"""What comes of following a script."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from preflight.job.script.evaluation.values import CERTAIN, UNKNOWN, Certainty, Value
from preflight.records.script import ArgumentRefusal
from preflight.records.source import Source


@dataclass(eq=False)
class LibraryCall:
    """A call of something that is not the script's own."""

    name: str  # `torch.cuda.init`; `.cuda` for a method of a value that we do not know; `import tinycudann`
    place: Source
    certainty: Certainty  # that it is made
    positional: tuple[Value, ...] = ()
    keywords: Mapping[str, Value] = field(default_factory=dict)
    has_more: bool = False  # it may be given arguments that we cannot see
    receiver: Value = UNKNOWN
    is_caught: bool = False  # a `try` around it lets the script go on if it raises
    is_guarded: bool = False  # by a test of `__name__`
    started_by: "LibraryCall | None" = None  # in a process that this call starts
    target: str = ""  # the name that its result is given
    written: tuple[str, ...] = ()  # the keywords that stand in the call itself, or the names after `from ... import`
    after_unseen: str | None = None  # the first code before it that we did not follow

    def __post_init__(self) -> None:
        self.last_name = self.name.rpartition(".")[2]  # the function, class or method alone
        self.library = self.name.partition(".")[0]

    @property
    def must_work(self) -> bool:
        """Whether the script surely dies if this call does."""
        return self.certainty == CERTAIN and not self.is_caught

    def argument(self, keyword: str, position: int | None = None) -> Value | None:
        """Return an argument, UNKNOWN if it may be among those that we cannot see, and None if it is left out."""
        if keyword in self.keywords:
            return self.keywords[keyword]
        if position is not None and position < len(self.positional):
            return self.positional[position]
        return UNKNOWN if self.has_more else None

    def constant(self, keyword: str, position: int | None = None) -> Any:
        """Return an argument's likeliest value if that is a constant, and otherwise None."""
        value = self.argument(keyword, position)
        return value.held if value and value.is_constant else None


class StrictParse(NamedTuple):
    """A parser of dataclasses that refuses any flag but their fields."""

    call: LibraryCall
    classes: tuple[str, ...]  # those of a library, whose fields are read from what is installed
    own_fields: tuple[str, ...]
    flags: tuple[str, ...]  # that it is given, without dashes


@dataclass
class CommandLine:
    """What the script's parsers, taken together, make of its command line."""

    long_names: dict[str, str] = field(default_factory=dict)  # of each flag: `-b` gives `--batch-size`
    switches: set[str] = field(default_factory=set)  # flags that take no value
    defaults: dict[str, Any] = field(default_factory=dict)  # by the long name, without its dashes
    values: dict[str, Value] = field(default_factory=dict)  # as they were parsed, by `dest`
    dataclasses: list[str] = field(default_factory=list)  # a library's, whose fields are flags as well
    is_complete: bool = False  # a parser that we saw whole refuses every other flag
    takes_prefixes: bool = False
    refusal: ArgumentRefusal | None = None
    after_unseen: str | None = None  # as for a call
    strict_parse: StrictParse | None = None


@dataclass
class ScriptTrace:
    """The calls in the order that they would be made. A change to `os.environ` is a call of `os.putenv`."""

    calls: list[LibraryCall] = field(default_factory=list)
    command_line: CommandLine = field(default_factory=CommandLine)
    has_local_modules: bool = False  # of which we may have followed only a part
    unseen: str | None = None  # the first code that we did not follow, such as `train.py:3`
    unseen_line: int | None = None  # the script's own statement that led to the first such code, imports aside

    @property
    def imported(self) -> set[str]:
        """The top-level packages of all imports that were met."""
        return {call.name.removeprefix("import ") for call in self.calls if call.name.startswith("import ")}

    def named(self, *last_names: str, least: Certainty = Certainty.POSSIBLE) -> list[LibraryCall]:
        """Return the calls of these functions or methods that are at least so certain, the most certain first."""
        found = [call for call in self.calls if call.certainty >= least and call.last_name in last_names]
        return sorted(found, key=lambda call: -call.certainty)
