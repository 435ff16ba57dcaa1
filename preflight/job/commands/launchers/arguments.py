"""What follows the launcher: the script, the configs that it is given, its flags and its overrides."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from preflight.job.builder import in_doubt
from preflight.job.commands.kinds import CONFIG_SUFFIXES
from preflight.job.commands.launchers.builder import Launch
from preflight.job.commands.launchers.prefixes import Command
from preflight.job.configs import read_invocation
from preflight.job.invocation import Invocation
from preflight.job.merge import merge
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.spec import JobSpec, Note, Setting

MAX_CONFIGS = 16

_CONFIG_FLAG = (
    r"(job\.|train(ing)?_|exp_|run_|yaml_)?(c|cfg|conf|configs?)(_file|_path|_name)?|b|base|opt|hparams|recipe"
)


class Arguments(NamedTuple):
    flags: dict[str, list[str]]  # by name without the leading dashes; a switch has no values
    overrides: list[str]  # `key=value`
    operands: list[str]

    def values(self, *names: str) -> list[str]:
        return [value for flag, values in self.flags.items() if _plain(flag) in names for value in values]


def read_program(launch: Launch, command: Command) -> JobSpec:
    program, scope = launch.program, command.scope
    if not program or program[0] == "-c":
        return JobSpec()
    name, words = (program[1], program[2:]) if program[0] == "-m" and len(program) > 1 else (program[0], program[1:])
    if launch.subcommand:
        name, words = launch.subcommand.program, launch.subcommand.words
    script = _script(program, launch.uses_python, scope)
    arguments = split_arguments(words)
    paths = _config_paths(arguments) or _hydra_config(script, arguments, scope)
    call = Invocation(
        program=name,
        subcommand=launch.subcommand.name if launch.subcommand else "",
        flags=arguments.flags,
        overrides=tuple(arguments.overrides),
        operands=tuple(arguments.operands),
        configs=tuple(paths),
    )
    spec = read_invocation(call, scope)
    if hidden := next((word for word in arguments.operands if word.startswith("$") and word not in paths), None):
        note = Note(scope.located(f"{hidden} may hold more arguments, which were not read"))
        spec = merge(in_doubt(spec), JobSpec(notes=(note,)))
    if script:
        spec = merge(spec, JobSpec({"launch.script": Setting(script, "stated", scope.source("the command"))}))
    return spec


def _script(program: tuple[str, ...], uses_python: bool, scope: Scope) -> str | None:
    if program[0] == "-m":
        stem = os.path.join(*"".join(program[1:2]).split("."))
        return scope.find(f"{stem}.py") or scope.find(os.path.join(stem, "__main__.py"))
    if program[0] == "-" or not (uses_python or program[0].endswith(".py")):
        return None
    return scope.find(program[0]) or program[0]


def split_arguments(words: Sequence[str]) -> Arguments:
    """By convention alone, as the script's own parser is never run."""
    arguments = Arguments({}, [], [])
    name, is_open = "", False
    values: list[str] | None = None  # of the flag before this word
    for at, word in enumerate(words):
        if re.match(r"--?[A-Za-z]", word):
            name, equals, value = word.lstrip("-").partition("=")
            is_repeatable = re.fullmatch(_CONFIG_FLAG, _plain(name))
            values = arguments.flags.setdefault(name, []) if is_repeatable else []
            values += [value] if equals else []
            arguments.flags[name] = values
            is_open = not equals
        elif re.match(r"[+~]{0,2}[A-Za-z_][\w./@-]*=|~[A-Za-z][\w.]*$", word):
            arguments.overrides.append(word)
            values = None
        elif values is not None and word != "--" and (is_open or _continues(name, values, word)):
            values.append(word)
            is_open = False
        elif at and re.fullmatch(r"[A-Z_]+(\.[A-Z_]+)+", words[at - 1]):  # yacs: SOLVER.IMS_PER_BATCH 16
            arguments.overrides.append(f"{words[at - 1]}={word}")
        else:
            arguments.operands.append(word)
            values = None
    return arguments


def _continues(flag: str, values: list[str], word: str) -> bool:
    """Whether a word is one more value of a flag, and not an operand after it."""
    if values[-1].endswith(CONFIG_SUFFIXES):
        return word.endswith(CONFIG_SUFFIXES)
    return (values[-1].isdigit() and word.isdigit()) or ("target" in flag and word.isidentifier())


def _plain(flag: str) -> str:
    return flag.lower().replace("-", "_")


def _config_paths(arguments: Arguments) -> list[str]:
    flags = [_plain(flag) for flag in arguments.flags if re.fullmatch(_CONFIG_FLAG, _plain(flag))]
    paths = [value for value in arguments.values(*flags) if value.lower().endswith(CONFIG_SUFFIXES)]
    # What --config names is a config, whatever it looks like: a path that we cannot resolve, or torchtune's own name.
    paths += [value for value in arguments.values("config") if value not in paths]
    operands = [word for word in arguments.operands if word.lower().endswith(CONFIG_SUFFIXES)]
    is_hydra = bool(arguments.values("config_name", "cn"))
    return [] if is_hydra else (paths or operands[:1])[:MAX_CONFIGS]


def _hydra_config(script: str | None, arguments: Arguments, scope: Scope) -> list[str]:
    """The file that `@hydra.main(config_path=..., config_name=...)` and Hydra's own flags point to."""
    text = ""
    with suppress(InputError):
        text = scope.read(script)[1] if script else ""
    decorator = re.search(r"^@hydra\.main\(([^)]*)\)", text, re.MULTILINE) if "@hydra.main" in text else None
    if not script or not decorator:
        return []
    written = dict(re.findall(r"""config_(path|name)\s*=\s*["']([^"']*)["']""", decorator[1]))
    folder = [written.get("path", ""), *arguments.values("config_path", "cp")][-1]
    name = [written.get("name"), *arguments.values("config_name", "cn")][-1]
    if not name:
        return []
    name = name if name.endswith(CONFIG_SUFFIXES) else f"{name}.yaml"
    places = [os.path.join(os.path.dirname(script), folder), *arguments.values("config_dir", "cd")]
    return [
        next(filter(None, (scope.find(os.path.join(place, name)) for place in places)), os.path.join(places[0], name))
    ]
