"""What follows the launcher: the script, the configs that it is given, its flags and its overrides."""

import os
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from preflight.job.commands.launchers.draft import Launch
from preflight.job.commands.launchers.named import in_doubt, load_named, read_named
from preflight.job.commands.manifests import CONFIG_SUFFIXES
from preflight.job.dialects import read_flags
from preflight.job.dialects.toolkit.tree import typed
from preflight.job.merge import merge
from preflight.job.scope import Scope, is_unresolved
from preflight.records.errors import InputError
from preflight.records.job import Job
from preflight.records.spec import JobSpec, Note, Setting, Spelling

MAX_CONFIGS = 16

_CONFIG_FLAG = (
    r"(job\.|train(ing)?_|exp_|run_|yaml_)?(c|cfg|conf|configs?)(_file|_path|_name)?|b|base|opt|hparams|recipe"
)
_DEEPSPEED_FLAGS = ("deepspeed", "deepspeed_config", "deepspeed_config_file", "ds_config")
_NUMBER_FLAGS = {"b": "batch_size", "j": "workers"}  # as in torchvision's and timm's scripts


class Arguments(NamedTuple):
    flags: dict[str, list[str]]  # by name without the leading dashes; a switch has no values
    overrides: list[str]  # `key=value`
    operands: list[str]

    def values(self, *names: str) -> list[str]:
        return [value for flag, values in self.flags.items() if _plain(flag) in names for value in values]


def read_program(launch: Launch, scope: Scope) -> JobSpec:
    program = launch.program
    if not program or program[0] == "-c":
        return JobSpec()
    name, words = (program[1], program[2:]) if program[0] == "-m" and len(program) > 1 else (program[0], program[1:])
    script = _script(program, launch.uses_python, scope)
    arguments = split_arguments(words)
    paths = _config_paths(arguments) or _hydra_config(script, arguments, scope)
    spec = _read_configs(paths, arguments, scope)
    is_config_unread = bool(paths) and not spec.sources
    if not any(source.kind == "config" for source in spec.sources):  # no config took the flags in
        spec = merge(spec, _read_flags(arguments, scope.located(os.path.basename(name))))
    spec = merge(_read_deepspeed_config(arguments, spec, scope), spec)
    if hidden := next((word for word in arguments.operands if word.startswith("$") and word not in paths), None):
        note = Note(scope.located(f"{hidden} may hold more arguments, which were not read"))
        spec = merge(in_doubt(spec), JobSpec(notes=(note,)))
    elif is_config_unread:
        spec = in_doubt(spec)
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


def _read_configs(paths: list[str], arguments: Arguments, scope: Scope) -> JobSpec:
    """Beside a config, a flag is an override of the key with its name."""
    overrides = [f"{name}={_text(values)}" for name, values in _settings_flags(arguments).items()]
    specs = []
    for path in paths:
        if path.endswith(".py"):
            specs.append(JobSpec(notes=(Note(f"{path} is a config in Python, which is never run or read"),)))
            continue
        document, notes = load_named(path, scope)
        specs.append(read_named(document, [*overrides, *arguments.overrides]) if document else JobSpec(notes=notes))
    return merge(*specs)


def _settings_flags(arguments: Arguments) -> dict[str, list[str]]:
    flags = {}
    for name, values in arguments.flags.items():
        if name in _NUMBER_FLAGS and values and values[-1].isdigit():
            flags[_NUMBER_FLAGS[name]] = values[-1:]
        elif not re.fullmatch(r"(job\.)?(config|cfg)(_\w+)?|[a-z]|base|c[npd]", _plain(name)):
            flags[name] = values
    return flags


def _text(values: list[str]) -> str:
    return "true" if not values else values[0] if len(values) == 1 else f"[{', '.join(values)}]"


def _read_flags(arguments: Arguments, where: str) -> JobSpec:
    flags = {name: _text(values) for name, values in _settings_flags(arguments).items()}
    words = {name.lstrip("+"): value for name, _, value in (word.partition("=") for word in arguments.overrides)}
    if not flags and not words:
        return JobSpec()
    spec = read_flags(
        {name: text if is_unresolved(text) else typed(text) for name, text in (flags | words).items()}, where
    )
    spellings = (
        {key: _as_words(spelling, words) for key, spelling in spec.spellings.items()} if words else spec.spellings
    )
    return replace(spec, sources=(), spellings=spellings)


def _as_words(spelling: Spelling, names: Container[str]) -> Spelling:
    """A fix for a key that was given as `key=value` is written that way, not as a flag."""

    def respelt(value: Any, job: Job) -> str | None:
        line = spelling(value, job)
        return line and re.sub(r"--([^\s=]+)[ =]", lambda flag: f"{flag[1]}=" if flag[1] in names else flag[0], line)

    return respelt


def _read_deepspeed_config(arguments: Arguments, so_far: JobSpec, scope: Scope) -> JobSpec:
    """Unless the reader of the flags has followed it already."""
    path = next(
        (value for value in arguments.values(*_DEEPSPEED_FLAGS) if value.endswith(".json") or is_unresolved(value)),
        None,
    )
    said = [*(setting.source.file for setting in so_far.settings.values()), *(note.text for note in so_far.notes)]
    if not path or any(os.path.basename(path) in text for text in said):
        return JobSpec()
    document, notes = load_named(path, scope)
    return read_named(document, ()) if document else JobSpec(notes=notes)
