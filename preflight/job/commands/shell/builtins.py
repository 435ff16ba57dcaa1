"""The commands that change a shell's state, and the few whose output we can tell."""

import os
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from preflight.job.commands.shell.arithmetic import calculate
from preflight.job.commands.shell.expansion import Expander
from preflight.job.commands.shell.state import State, Value
from preflight.job.commands.shell.tokens import Letters, ShellArray, Word
from preflight.job.scope import Scope, is_unresolved

Shadowed = dict[str, Value | None]  # what a function's `local` variables held before it

_INSTALLS = r"\b(pip3?|conda|mamba|micromamba|apt|apt-get|yum|dnf|poetry|mim)( -\S+)* install|uv (sync|add)|setup\.py"
# These install nothing, end no process, and write no file unless their output is sent to one.
_HARMLESS = frozenset(
    """
    basename cat cut date df dirname echo env exit expr free getent grep head hostname id ls mkdir nproc nvidia-smi
    printenv printf pwd readlink realpath return scontrol seq tail tr trap ulimit umask uname wc which whoami
    """.split()  # noqa: SIM905
)
_ACTIVATORS = ("conda", "mamba", "micromamba", "module", "ml", "spack", "workon", "pyenv")


class Assignment(NamedTuple):
    """`name=value`, `name+=value` or `name[index]=value`."""

    name: str
    has_index: bool
    appends: bool
    value: Word


def _assignment(word: Word) -> Assignment | None:
    start = word[0].text if word and isinstance(word[0], Letters) and not word[0].is_quoted else ""
    if not (found := re.match(r"([A-Za-z_]\w*)(?:(\[)|(\+?)=)", start, re.ASCII)):
        return None
    return Assignment(found[1], bool(found[2]), bool(found[3]), (Letters(start[found.end() :], False), *word[1:]))


def leading_assignments(words: Sequence[Word]) -> list[Assignment]:
    """Return the assignments before a command."""
    return list(filter(None, takewhile(bool, map(_assignment, words))))


def assign(assignment: Assignment, state: State, expander: Expander, export: bool = False) -> None:
    """Give a variable its value."""
    name, last = assignment.name, assignment.value[-1]
    old = (state.get(name) or "") if assignment.appends else ""
    value: Value
    if assignment.has_index:
        value = f"${name}"
    elif isinstance(last, ShellArray):
        value = (*(old if isinstance(old, tuple) else filter(None, [old])), *expander.fields(last.elements))
    else:
        value = old + expander.text(assignment.value) if isinstance(old, str) else f"${name}"
    state.run.spend(len(old))
    state.set(name, value, export)


def declare(command: str, words: Sequence[Word], state: State, expander: Expander, shadowed: Shadowed) -> None:
    """Follow `export`, `local` and their kind."""
    flags = ""
    for word in words:
        assignment = _assignment(word)
        for field in [assignment.name] if assignment else expander.fields([word]):
            name, equals, value = field.partition("=")
            if field.startswith("-"):
                flags += field
            elif not name.isidentifier():
                state.miss(f"{command} {field[:40]}")  # export $(cat .env)
            else:
                shadowed.setdefault(name, state.get(name))
                export = (command == "export" and "n" not in flags) or "x" in flags
                if assignment:
                    assign(assignment, state, expander, export)
                elif equals or state.get(name) is not None:
                    state.set(name, value if equals else state.get(name), export)
                elif export:
                    state.exported.add(name)
                if command != "export" and re.search("[Ain]", flags):  # a table, a sum or a reference
                    state.forget(name)


def change(name: str, operands: Sequence[str], state: State) -> bool:
    """Say whether this is a command that only changes the state."""
    plain = [word for word in operands if not word.startswith("-")]
    if name in ("cd", "pushd"):
        state.scope = state.scope.entering(plain[0]) if plain else state.scope
    elif name == "unset":
        state.values |= dict.fromkeys(plain)
        state.exported.difference_update(plain)
        state.removed.update(plain)
    elif name == "shift":
        count = calculate(plain[0], lambda name: None) if plain else 1
        state.arguments = None if state.arguments is None or count is None else state.arguments[count:]
    elif name == "set":
        _set(operands, state)
    elif name in ("read", "mapfile", "readarray", "getopts", "let") or (name == "printf" and "-v" in operands[:1]):
        for variable in ["OPTARG"] + [re.split(r"\W", word)[0] for word in plain]:
            state.forget(variable)
    elif name in _ACTIVATORS and plain[:1] != ["run"]:
        state.scope = state.scope._replace(python_wrapper=" ".join([name, *plain[:1]]))
        state.note_unseen(" ".join([name, *plain[:1]]))
    else:
        return False
    return True


def read_document(operands: Sequence[str], text: str, state: State) -> bool:
    """Follow `read -d '' NAME <<END`, which takes a whole here-document. Say whether that is what it was."""
    match [word for word in operands if word != "-r"]:
        case ["-d" | "-rd", "" | "\\0", name] | ["-d", name] if name.isidentifier():
            state.set(name, text.strip())
            return True
    return False


def note_effects(words: Sequence[str], writes_file: bool, state: State) -> None:
    """Remember a command after which the machine may not be as we saw it."""
    name = os.path.basename(words[0])
    is_harmless = name in _HARMLESS and not (name == "env" and len(words) > 1)
    if not is_harmless or writes_file:
        state.note_unseen(name[:40])
    if found := re.search(_INSTALLS, " ".join(map(os.path.basename, words[:6]))):
        state.scope = state.scope._replace(installer=found[0])


def _set(operands: Sequence[str], state: State) -> None:
    for at, word in enumerate(operands):
        if word == "--":
            state.arguments = tuple(operands[at + 1 :])
            return
        if re.fullmatch(r"[-+][a-z]*a[a-z]*", word):
            state.exports_all = word.startswith("-")
        elif word == "allexport" and at:
            state.exports_all = operands[at - 1].startswith("-")


def activate(path: str, state: State) -> bool:
    """Say whether a sourced file picks a Python environment. Such a file is long, and sets nothing else that we use."""
    folder, name = os.path.split(path)
    if name not in ("activate", "conda.sh", "mamba.sh", ".bashrc", ".bash_profile", ".profile"):
        return False
    root = state.scope.find(os.path.join(folder, "..", "pyvenv.cfg")) if name == "activate" else None
    if root and not state.scope.in_container:
        programs = os.path.abspath(os.path.join(os.path.dirname(root), "bin"))
        state.set("PATH", f"{programs}{os.pathsep}{state.get('PATH') or '$PATH'}", export=True)
    state.scope = state.scope._replace(python_wrapper=None if root else f"source {name}")
    if not root:
        state.note_unseen(f"source {name}")
    return True


def output_of(words: Sequence[str], scope: Scope) -> str | None:
    """Return what a command prints, for the few that we can tell."""
    if any(map(is_unresolved, words)):
        return None
    name, operands = words[0], [word for word in words[1:] if not re.fullmatch(r"--|-[a-zA-Z]", word)]
    match name, operands:
        case "pwd", []:
            return os.path.abspath(scope.folders[0])
        case "dirname", [path]:
            return os.path.dirname(path.rstrip("/")) or ("/" if path.startswith("/") else ".")
        case "basename", [path]:
            return os.path.basename(path.rstrip("/"))
        case "realpath" | "readlink", [path]:
            return os.path.abspath(os.path.join(scope.folders[0], path))
        case "echo", _ if len(operands) == len(words) - 1:
            return " ".join(operands)
        case "expr", _:
            number = calculate(" ".join(operands), lambda name: None)
            return None if number is None else str(number)
    return None
