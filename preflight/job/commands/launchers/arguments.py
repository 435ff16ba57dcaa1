"""What follows the launcher: the script, the configs that it is given, its flags and its overrides."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from preflight.job.builder import in_doubt
from preflight.job.commands.kinds import CONFIG_SUFFIXES
from preflight.job.commands.launchers.builder import LauncherReading
from preflight.job.commands.launchers.prefixes import Command
from preflight.job.configs import read_invocation
from preflight.job.invocation import Invocation, plain_name
from preflight.job.merge import merge
from preflight.job.scope import Scope
from preflight.job.script import open_script
from preflight.job.script.start import ScriptStart
from preflight.records.settings import Note, Setting
from preflight.records.spec import JobSpec

if TYPE_CHECKING:
    from preflight.job.script.reading import ParsedScript

MAX_CONFIGS = 16
INLINE = "(inline)"  # the name of a script that is given with `-c`, or as a here-document

_SUFFIXES = (*CONFIG_SUFFIXES, ".py")
_CONFIG_FLAG = (
    r"(job\.|train(ing)?_|exp_|run_|yaml_|py_)?(c|cfg|conf|configs?|args|h?params|settings)"
    r"(_file|_path|_name|_json|_yaml)?|b|y|base|opt|yaml|recipe"
)
_OVERRIDE = r"[+~]{0,2}[A-Za-z_][\w./@-]*=|~[A-Za-z][\w.]*$"
_OVERRIDE_LISTS = ("opts", "options", "cfg_options", "overrides", "set")  # flags that are followed by overrides


def read_program(launch: LauncherReading, command: Command) -> JobSpec:
    """Return what the program that trains, its arguments and its configs say about the job."""
    program, scope = launch.program, command.scope
    code = "".join(program[1:2]) if program[:1] == ("-c",) else None
    if launch.uses_python and program[:1] in ((), ("-",)):
        code = command.stdin
    if code is not None:
        inline = (INLINE, *program[2 if program[:1] == ("-c",) else 1 :])
        return _read_script(INLINE, launch._replace(program=inline), scope.holding(INLINE, code))
    if not program:
        return JobSpec()
    path = _script_path(launch, scope)
    if path is None:
        return _read_arguments(_invocation(launch), scope)
    named = JobSpec({"launch.script": Setting(path, "stated", scope.source("the command"))})
    return merge(_read_script(path, launch, scope), named)


def _script_path(launch: LauncherReading, scope: Scope) -> str | None:
    program = launch.program
    if launch.subcommand:
        return None
    if program[0] == "-m":
        stem = os.path.join(*"".join(program[1:2]).split("."))
        return scope.find(f"{stem}.py", os.path.join(stem, "__main__.py"))
    if program[0] == "-" or not (launch.uses_python or program[0].endswith(".py")):
        return None
    return scope.find(program[0]) or program[0]


def _read_script(path: str, launch: LauncherReading, scope: Scope) -> JobSpec:
    """The script is parsed first: it says which flags are switches, and its defaults are the lowest layer."""
    words = _name_and_words(launch)[1]
    script = open_script(path, ScriptStart.under(launch.spec, scope, words, launch.local_rank_flag))
    if isinstance(script, Note):
        return merge(_read_arguments(_invocation(launch), scope), JobSpec(notes=(script,)))
    is_module = launch.program[0] == "-m"
    is_certain = scope.surely_finds(path if is_module else launch.program[0])
    script.facts = script.facts._replace(runs_as_module=is_module, is_launch_certain=is_certain)
    if is_module and os.path.basename(path) == "__main__.py":  # a spawned process never runs that again
        script.facts = script.facts._replace(unguarded_start=None)
    line = script.trace.command_line
    call = _invocation(launch, line.switches, line.long_names)
    configs = call.configs or _hydra_config(path, script, call, scope) or _default_config(script, call, scope)
    call = replace(call, configs=configs, defaults=script.defaults, trainer=script.trainer.name, script=script.facts)
    return script.with_arguments(_read_arguments(call, scope))


def _read_arguments(call: Invocation, scope: Scope) -> JobSpec:
    spec = read_invocation(call, scope)
    hidden = next((word for word in call.operands if word.startswith("$") and word not in call.configs), None)
    if hidden is None:
        return spec
    note = Note(scope.located(f"{hidden} may hold more arguments, which were not read"))
    settings = {key: _guess_of_default(setting) for key, setting in in_doubt(spec).settings.items()}
    return replace(spec, settings=settings, notes=(*spec.notes, note))


def _guess_of_default(setting: Setting) -> Setting:
    is_default = setting.source.kind == "script" and setting.origin == "stated"
    return setting._replace(origin="guessed") if is_default else setting


def _name_and_words(launch: LauncherReading) -> tuple[str, tuple[str, ...]]:
    program = launch.program
    if launch.subcommand:
        return launch.subcommand.program, launch.subcommand.words
    start = 1 if program[0] == "-m" and len(program) > 1 else 0
    return program[start], program[start + 1 :]


def _invocation(
    launch: LauncherReading, switches: Collection[str] = (), long_names: Mapping[str, str] = {}
) -> Invocation:
    name, words = _name_and_words(launch)
    call = split_arguments(words, switches, long_names)
    subcommand = launch.subcommand.name if launch.subcommand else ""
    return replace(call, program=name, subcommand=subcommand, configs=_config_paths(call))


def split_arguments(
    words: Sequence[str], switches: Collection[str] = (), long_names: Mapping[str, str] = {}
) -> Invocation:
    """Sort words by kind: by what the script's parser says of its flags, and otherwise by convention."""
    flags: dict[str, list[str]] = {}
    overrides, operands = [], []
    name = None  # of the flag that the next word may belong to
    for before, word in zip(("", *words), words, strict=False):
        if re.match(r"--?[A-Za-z]", word):
            name = _add_flag(word, flags, switches, long_names)
        elif re.match(_OVERRIDE, word):
            overrides.append(word)
            name = None
        elif name and word != "--" and _takes(name, flags[name], before, word):
            flags[name].append(word)
        elif re.fullmatch(r"[A-Z_]+(\.[A-Z_]+)+", before):  # yacs: SOLVER.IMS_PER_BATCH 16
            overrides.append(f"{before}={word}")
        else:
            operands.append(word)
            name = None
    return Invocation(program="", flags=flags, overrides=tuple(overrides), operands=tuple(operands))


def _add_flag(
    word: str, flags: dict[str, list[str]], switches: Collection[str], long_names: Mapping[str, str]
) -> str | None:
    """Add a flag under its long name. Return that name if values may follow."""
    typed, equals, value = word.partition("=")
    name = long_names.get(typed, typed).lstrip("-")
    if plain_name(name) in _OVERRIDE_LISTS and not equals:
        return None
    if name not in flags or not re.fullmatch(_CONFIG_FLAG, plain_name(name)):  # several configs add up
        flags[name] = []
    if equals:
        flags[name].append(value)
    return None if typed in switches else name


def _takes(flag: str, values: list[str], before: str, word: str) -> bool:
    """Say whether a word is a value of the flag before it, and not an operand."""
    if not values or (before.startswith("-") and "=" not in before and before != values[-1]):
        return True
    if values[-1].endswith(CONFIG_SUFFIXES):
        return word.endswith(CONFIG_SUFFIXES)
    return (values[-1].isdigit() and word.isdigit()) or ("target" in flag and word.isidentifier())


def _config_paths(call: Invocation) -> tuple[str, ...]:
    if call.values("config_name", "cn"):  # Hydra's
        return ()
    names = [plain_name(flag) for flag in call.flags if re.fullmatch(_CONFIG_FLAG, plain_name(flag))]
    paths = [value for value in call.values(*names) if value.lower().endswith(_SUFFIXES)]
    # What --config names is a config, whatever it looks like: a path that we cannot resolve, or torchtune's own name.
    paths += [value for value in call.values("config") if value not in paths]
    operands = [word for word in call.operands if word.lower().endswith(_SUFFIXES)]
    return tuple(paths or operands[:1])[:MAX_CONFIGS]


def _default_config(script: ParsedScript, call: Invocation, scope: Scope) -> tuple[str, ...]:
    """Return the config that the script reads where the command names none."""
    for name, default in script.trace.command_line.defaults.items():
        is_config = re.fullmatch(_CONFIG_FLAG, plain_name(name)) and name not in call.flags
        if is_config and isinstance(default, str) and default.endswith(_SUFFIXES) and scope.find(default):
            return (default,)
    return ()


def _hydra_config(path: str, script: ParsedScript, call: Invocation, scope: Scope) -> tuple[str, ...]:
    """Return the file that `@hydra.main(config_path=..., config_name=...)` and Hydra's own flags point to."""
    main = next((one for one in script.trace.calls if one.name == "hydra.main"), None)
    if main is None:
        return ()
    folder = [main.constant("config_path", 0) or "", *call.values("config_path", "cp")][-1]
    name = [main.constant("config_name", 1), *call.values("config_name", "cn")][-1]
    if not isinstance(name, str) or not isinstance(folder, str):
        return ()
    file = name if name.endswith(CONFIG_SUFFIXES) else f"{name}.yaml"
    folders = [os.path.join(os.path.dirname(path), folder), *call.values("config_dir", "cd")]
    places = [os.path.join(folder, file) for folder in folders]
    return (scope.find(*places) or places[0],)
