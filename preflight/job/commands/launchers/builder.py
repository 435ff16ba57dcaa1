"""What every launcher and manifest reader fills in."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from preflight.inputs.scalars import shown
from preflight.job.builder import JobBuilder
from preflight.job.commands.launchers.options import Option, from_variable
from preflight.job.scope import Scope, is_unresolved
from preflight.job.values import parse_value
from preflight.records.settings import Note
from preflight.records.spec import JobSpec

DEFAULT_PORT = 29500  # torch's, which every launcher follows
FREE_PORT = 0

_GPU_COUNTS = ("$(nvidia-smi)", "$(device_count)")  # as the shell's reader shortens the commands that count GPUs
_VARIABLES = {
    "launch.nproc": "NPROC_PER_NODE",
    "launch.nnodes": "NNODES",
    "launch.node_rank": "NODE_RANK",
    "launch.master_addr": "MASTER_ADDR",
    "launch.master_port": "MASTER_PORT",
}


class Subcommand(NamedTuple):
    """A framework's own command, such as `trl dpo`, and the words that are meant for its trainer."""

    program: str
    name: str
    words: tuple[str, ...]


class LauncherReading(NamedTuple):
    """What a launcher makes of its words."""

    spec: JobSpec
    program: tuple[str, ...]  # one rank's arguments to Python: the script, or `-m` and a module, then their own
    uses_python: bool = True  # False: `program` starts with an executable
    local_rank_flag: str | None = None  # put before the script's own arguments, as `FLAG=N`
    subcommand: Subcommand | None = None


class OptionBuilder(JobBuilder):
    """A builder that reads a command's options, its variables or a manifest's fields."""

    def spell(self, key: str, lead: str, written: Callable[[Any], object] = str) -> None:
        """Write a fix for this key as `lead` and the value."""
        self.spellings[key] = lambda value, job: Option("", lead).line(written(value))

    def read(self, key: str, option: Option | None, convert: Callable[[str], Any] = str) -> bool:
        """Set a key from an option, and say whether that gave a value.

        `convert` raises ValueError with what it expected.
        """
        if option is None:
            return False
        self.spell(key, option.lead)
        what = self.what(option)
        if key == "launch.nproc" and option.value in _GPU_COUNTS:
            self.state(key, "auto", what, "guessed")
            return False
        if is_unresolved(option.value):
            self.unknown(key, f"{what} is {shown(option.value)}")
            return False
        try:
            self.state(key, parse_value(key, convert(option.value)), what)
        except ValueError as error:
            self.notes.append(Note(self.scope.located(f"{what} is {shown(option.value)}"), f"write {error}", key))
            return False
        return True

    def what(self, option: Option) -> str:
        """Name an option as a user would look for it: `torchrun --nnodes`."""
        return f"{self.program} {option.name}" if option.name.startswith("-") else option.name

    def unknown(self, key: str, why: str) -> None:
        """Record a value that only the run will know. It is worth a note where the estimates hang on it."""
        if key == "launch.nproc":
            self.state(key, "auto", why, "guessed")
            text, fix = f"{why}, so the ranks are a guess", "pass --nproc N"
        elif key == "launch.nnodes":
            self.state(key, 1, why, "guessed")
            text, fix = f"{why}, so the nodes are not known yet", f"pass --set {key}=N"
        elif key.startswith("resources."):
            text, fix = f"{why}, which is not known yet", f"pass --set {key}=..."
        else:
            return
        self.notes.append(Note(self.scope.located(text), fix, key, is_undecided=True))

    def read_launch_variables(self, defaults: Mapping[str, Any]) -> None:
        """Read NPROC_PER_NODE and its kind, from which some frameworks make torchrun's options."""
        for key, name in _VARIABLES.items():
            self.spell(key, f"{name}=")
            if option := from_variable(self.scope, name):
                self.read(key, option)
            elif key in defaults:
                self.assume(key, defaults[key])


def launcher_builder(name: str, scope: Scope) -> OptionBuilder:
    """Return a builder that has this program as the job's launcher."""
    builder = OptionBuilder(name, scope)
    builder.state("launch.launcher", name, "the launch command")
    return builder


def program_of(rest: tuple[str, ...], is_module: bool) -> tuple[str, ...]:
    """Return the words after a launcher's options as arguments to Python."""
    if rest[1:2] == ("--",):  # the launcher's argparse drops it along with the script's name
        rest = (rest[0], *rest[2:])
    return ("-m", *rest) if is_module and rest else rest
