"""The commands of a shell script that could be the launch, through every script that it calls."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from preflight.job.commands.jobscripts import sbatch
from preflight.job.commands.kinds import SHELL_SUFFIXES
from preflight.job.commands.launchers import find_program, launcher_of, python, runs_a_shell, slurm
from preflight.job.commands.launchers.options import scan
from preflight.job.commands.launchers.prefixes import Command
from preflight.job.commands.shell.state import Pass, State
from preflight.job.commands.shell.tokens import Place, Unreadable
from preflight.job.commands.shell.walk import Walk
from preflight.records.errors import InputError
from preflight.records.spec import Note

MAX_SCRIPTS_DEEP = 8
CHORE = 1  # the likeness of a program that prepares or evaluates
FILE_EFFORT = 5_000  # looking for a file costs as much as this many characters

_TRAINS = r"train|fine_?-?tun|sft|dpo|grpo|lora|(?<![a-z])fit|run_[cm]lm"
_TRAINERS = (
    r"trl (sft|dpo|grpo|kto)|litgpt (finetune|pretrain)|swift (sft|rlhf)|(yolo|composer|\w+-train) |xtuner train"
)
_CHORES = r"prep|download|convert|merge|eval|test|infer|export|token|setup|install"

Route = tuple[Place, ...]  # in the outermost script, then in each script that this place calls


class Script(NamedTuple):
    command: Command  # its scope and its request; the words do not matter
    text: str
    arguments: tuple[str, ...] | None  # None: we were not told
    is_inline: bool = False  # `bash -c`, or a here-document


class Candidate(NamedTuple):
    command: Command
    place: Route
    is_certain: bool
    likeness: int


class Search:
    def __init__(self, is_strict: bool) -> None:
        self.run = Pass(is_strict)
        self.candidates: list[Candidate] = []
        self.notes: list[Note] = []
        self.submission: Command | None = None  # the first request seen, for a script whose launch we cannot find
        self.last: Command | None = None  # the end of the outermost script, with all that it exports
        self._reading: list[str] = []

    def best(self) -> list[Candidate]:
        """In the order that they would run."""
        top = max((candidate.likeness for candidate in self.candidates), default=0)
        firsts: dict[Route, Candidate] = {}  # a line in a loop counts once
        for candidate in self.candidates:
            if candidate.likeness == top:
                firsts.setdefault(candidate.place, candidate)
        return list(firsts.values())

    def has_rival(self, chosen: Candidate) -> bool:
        """Whether it stands under a condition, and so does another launch that may run in its place."""
        others = (other for other in self.candidates if other.place != chosen.place and other.likeness > CHORE)
        return not chosen.is_certain and any(
            not other.is_certain or other.likeness >= chosen.likeness for other in others
        )

    def command(self, command: Command, place: Route = (), is_certain: bool = True, stdin: str | None = None) -> None:
        if command.request.scheduler:
            self.submission = self.submission or command
        if not runs_a_shell(command):
            if likeness := _likeness(command):
                self.candidates.append(Candidate(command, place, is_certain, likeness))
            return
        try:
            self.run.spend(FILE_EFFORT)
            if script := _script_of(command, stdin):
                self.script(script, place, is_certain)
        except InputError as error:
            self.notes.append(Note(command.scope.located(f"a script was not read: {error}")))
        except Unreadable:
            return

    def script(self, script: Script, place: Route = (), is_certain: bool = True) -> None:
        command, file = script.command, script.command.scope.file
        if script.text in self._reading or len(self._reading) == MAX_SCRIPTS_DEEP:
            return
        if command.request.scheduler:
            self.submission = self.submission or command
        state = State(self.run, command.scope, "bash" if script.is_inline else file, script.arguments)
        walk = Walk(state)
        try:
            walk.script(script.text)
        except Unreadable as error:
            what = command.scope.located("the shell command") if script.is_inline else file
            self.notes.append(Note(f"{what} was read only in part: {error}", "check it with `bash -n`"))
        self._reading.append(script.text)
        for call in walk.calls:
            inner = find_program(command._replace(words=call.words, scope=call.scope), in_script=True)
            self.command(inner, (*place, call.place), is_certain and call.is_certain, call.stdin)
        self._reading.pop()
        self.last = command._replace(scope=state.environment())


def _likeness(command: Command) -> int:
    """How much it looks like the training: 0 for not at all."""
    words = command.words
    if ("-m", "preflight") in pairwise(words):
        return 0
    launcher = launcher_of(words)
    program = python.without_options(words[1:]) if python.is_interpreter(command.name) else words
    if launcher:
        name = next((word for word in launcher[1] if word.endswith(".py")), "train")
    elif program[:1] == ("-m",) and python.is_interpreter(command.name):
        name = "".join(program[1:2])
        if not re.search(_TRAINS, name) and not command.tasks:
            return 0  # pip, venv, wandb
    elif program and (program[0].endswith(".py") or ("$" in program[0] and python.is_interpreter(command.name))):
        name = program[0]
    elif re.match(_TRAINERS, " ".join([command.name, *words[1:2]])):
        name = "train"
    else:
        return 0
    name = os.path.basename(name).lower()
    is_chore = re.search(_CHORES, name.replace("pretrain", "train")) and not re.match(_TRAINS, name)
    if is_chore:
        return CHORE
    return CHORE + (3 if re.search(_TRAINS, name) else 1) + (3 if launcher else 1 if command.tasks else 0)


def _script_of(command: Command, stdin: str | None) -> Script | None:
    """What a shell or `sbatch` is given to run. Raises InputError."""
    if command.name == "sbatch":
        scanned = scan(command.words[1:], slurm.SBATCH)
        wrapped = scanned.options["wrap"].value if "wrap" in scanned.options else None
        script = _opened(command, scanned.rest, wrapped or stdin)
        return script and script._replace(command=sbatch.submitted(script.command, script.text, scanned.options))
    if command.name.endswith(SHELL_SUFFIXES):
        return _opened(command, command.words, None)
    flags, rest = _shell_options(command.words[1:])
    if "c" in flags:
        return Script(command, "".join(rest[:1]), rest[2:], is_inline=True)
    return _opened(command, () if "s" in flags else rest, stdin)


def _opened(command: Command, words: tuple[str, ...], otherwise: str | None) -> Script | None:
    if not words:
        return None if otherwise is None else Script(command, otherwise, (), is_inline=True)
    place, text = command.scope.read(words[0])
    arguments = None if any(word in ("$@", "$*") for word in words[1:2]) else words[1:]
    return Script(command._replace(scope=command.scope._replace(file=place)), text, arguments)


def _shell_options(words: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """The one-letter flags, and the words after the options."""
    flags, at = "", 0
    while at < len(words) and words[at].startswith(("-", "+")):
        is_long = words[at].startswith("--")
        flags += "" if is_long else words[at]
        at += 2 if words[at] in ("--rcfile", "--init-file") or (not is_long and words[at][-1] in "oO") else 1
    return flags, tuple(words[at:])
