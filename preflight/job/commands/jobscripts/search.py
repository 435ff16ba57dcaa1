"""The commands of a shell script that could be the launch, through every script that it calls."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from preflight.job.commands.jobscripts import sbatch
from preflight.job.commands.kinds import SHELL_SUFFIXES
from preflight.job.commands.launchers import python, slurm
from preflight.job.commands.launchers.options import scan
from preflight.job.commands.launchers.prefixes import Command
from preflight.job.commands.launchers.recognise import KnownCommand, find_program, known_command, runs_a_shell
from preflight.job.commands.shell.state import Pass, State
from preflight.job.commands.shell.tokens import Place, ShellError
from preflight.job.commands.shell.walk import Walk
from preflight.records.errors import InputError
from preflight.records.settings import Note

MAX_SCRIPTS_DEEP = 8
CHORE = 1  # the likeness of a program that prepares or evaluates
TRAINING = 4  # that of one whose name says that it trains
FILE_EFFORT = 5_000  # looking for a file costs as much as this many characters

_TRAINS = r"train|fine_?-?tun|sft|dpo|grpo|lora|(?<![a-z])fit|run_[cm]lm"
_CHORES = r"prep|download|convert|merge|eval|test|infer|export|token|setup|install"

Route = tuple[Place, ...]  # in the outermost script, then in each script that this place calls


class ShellScript(NamedTuple):
    """The text that a shell runs, and its surroundings."""

    command: Command  # its scope and its request; the words do not matter
    text: str
    arguments: tuple[str, ...] | None  # None: we were not told
    is_inline: bool = False  # `bash -c`, or a here-document


class Candidate(NamedTuple):
    """A command that may be the launch."""

    command: Command
    place: Route
    turn: int  # how often its place was reached before
    is_certain: bool
    likeness: int


class LaunchSearch:
    """One pass over a script, which collects its candidates."""

    def __init__(self, is_strict: bool) -> None:
        self.run = Pass(is_strict)
        self.candidates: list[Candidate] = []
        self.notes: list[Note] = []
        self.submission: Command | None = None  # the first request seen, for a script whose launch we cannot find
        self.last: Command | None = None  # the end of the outermost script, with all that it exports
        self.unread: Note | None = None  # why the outermost script could not be read
        self._reading: list[str] = []
        self._turns: Counter[Route] = Counter()

    def best(self) -> list[Candidate]:
        """Return the launches: the likeliest first, then in the order that they would run. Each counts once."""
        top = max((candidate.likeness for candidate in self.candidates), default=0)
        distinct: dict[tuple[str, ...], Candidate] = {}
        for candidate in sorted(self.candidates, key=lambda candidate: candidate.likeness < top):
            if candidate.likeness >= min(top, TRAINING):
                distinct.setdefault(candidate.command.words, candidate)
        return list(distinct.values())

    def twin_of(self, candidate: Candidate) -> Candidate | None:
        """Return the same launch as another pass found it: at that place, and in that turn of a loop."""
        same = (other for other in self.candidates if (other.place, other.turn) == (candidate.place, candidate.turn))
        return next(same, None)

    def has_rival(self, chosen: Candidate) -> bool:
        """Whether it stands under a condition, and so does another launch that may run in its place."""
        others = (other for other in self.candidates if other.place != chosen.place and other.likeness > CHORE)
        return not chosen.is_certain and any(
            not other.is_certain or other.likeness >= chosen.likeness for other in others
        )

    def command(self, command: Command, place: Route = (), is_certain: bool = True) -> None:
        """Take in a command whose prefixes are gone, and the script that it may run."""
        if command.request.scheduler:
            self.submission = self.submission or command
        if not runs_a_shell(command):
            if likeness := _likeness(command):
                self.candidates.append(Candidate(command, place, self._turns[place], is_certain, likeness))
                self._turns[place] += 1
            return
        try:
            self.run.spend(FILE_EFFORT)
            if script := _script_of(command):
                self._note_line_ends(script)
                self.script(script, place, is_certain)
        except InputError as error:
            self.notes.append(Note(command.scope.located(f"a script was not read: {error}")))
            if not self._reading:
                self.unread = self.notes[-1]
        except ShellError:
            return

    def _note_line_ends(self, script: ShellScript) -> None:
        """A shell takes each CR for part of a word. sbatch refuses such a script, which `job.slurm` reports."""
        scope, is_batch = script.command.scope, script.command.request.is_submitted
        if not script.is_inline and not is_batch and os.name != "nt" and scope.has_dos_line_ends(scope.file):
            text = f"{scope.file} has DOS line ends, which a shell takes for part of each line"
            self.notes.append(Note(text, f"convert it: sed -i 's/\\r$//' {shlex.quote(scope.file)}"))

    def script(self, script: ShellScript, place: Route = (), is_certain: bool = True) -> None:
        """Take in every command of a script."""
        command, file = script.command, script.command.scope.file
        if script.text in self._reading or len(self._reading) == MAX_SCRIPTS_DEEP:
            return
        if command.request.scheduler:
            self.submission = self.submission or command
        state = State(self.run, command.scope, "bash" if script.is_inline else file, script.arguments)
        walk = Walk(state)
        try:
            walk.script(script.text)
        except ShellError as error:
            what = command.scope.located("the shell command") if script.is_inline else file
            self.notes.append(Note(f"{what} was read only in part: {error}", "check it with `bash -n`"))
        self._reading.append(script.text)
        for call in walk.calls:
            inner = find_program(command._replace(words=call.words, scope=call.scope, stdin=call.stdin), in_script=True)
            self.command(inner, (*place, call.place), is_certain and call.is_certain)
        self._reading.pop()
        self.last = command._replace(scope=state.environment())


def _likeness(command: Command) -> int:
    """Say how much a command looks like the training: 0 for not at all."""
    known = known_command(command.words)
    name = _program_name(command, known)
    if name is None or ("-m", "preflight") in pairwise(command.words):
        return 0
    name = os.path.basename(name).lower()
    if re.search(_CHORES, name.replace("pretrain", "train")) and not re.match(_TRAINS, name):
        return CHORE
    likeness = CHORE + (3 if re.search(_TRAINS, name) else 1)
    if known:
        return likeness + 3
    return likeness + 1 if command.tasks else likeness


def _program_name(command: Command, known: KnownCommand | None) -> str | None:
    """Return the script or module that a command runs, `train` if it surely trains, and None if it is not Python."""
    if known:
        scripts = () if known.subcommand else (word for word in known.words if word.endswith(".py"))
        return next(iter(scripts), "train")
    if not python.is_interpreter(command.name):
        if command.name.endswith("-train"):
            return "train"
        return command.name if command.name.endswith(".py") else None
    match python.without_options(command.words[1:]):
        case ("-m", module, *_) if re.search(_TRAINS, module) or command.tasks:  # not pip, venv or wandb
            return module
        case (script, *_) if script.endswith(".py") or "$" in script:
            return script
        case () | ("-", *_) if command.stdin and re.search(r"\.(backward|train|fit)\(", command.stdin):
            return "stdin"
    return None


def _script_of(command: Command) -> ShellScript | None:
    """What a shell or `sbatch` is given to run. Raises InputError."""
    if command.name == "sbatch":
        scanned = scan(command.words[1:], slurm.SBATCH)
        wrapped = scanned.options["wrap"].value if "wrap" in scanned.options else None
        script = _opened(command, scanned.rest, wrapped or command.stdin)
        return script and script._replace(command=sbatch.submitted(script.command, script.text, scanned.options))
    if command.name.endswith(SHELL_SUFFIXES):
        return _opened(command, command.words, None)
    flags, rest = _shell_options(command.words[1:])
    if "c" in flags:
        return ShellScript(command, "".join(rest[:1]), rest[2:], is_inline=True)
    return _opened(command, () if "s" in flags else rest, command.stdin)


def _opened(command: Command, words: tuple[str, ...], otherwise: str | None) -> ShellScript | None:
    if not words:
        return None if otherwise is None else ShellScript(command, otherwise, (), is_inline=True)
    place, text = command.scope.read(words[0])
    arguments = None if any(word in ("$@", "$*") for word in words[1:2]) else words[1:]
    return ShellScript(command._replace(scope=command.scope._replace(file=place)), text, arguments)


def _shell_options(words: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """The one-letter flags, and the words after the options."""
    flags, at = "", 0
    while at < len(words) and words[at].startswith(("-", "+")):
        is_long = words[at].startswith("--")
        flags += "" if is_long else words[at]
        at += 2 if words[at] in ("--rcfile", "--init-file") or (not is_long and words[at][-1] in "oO") else 1
    return flags, tuple(words[at:])
