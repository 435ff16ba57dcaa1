"""Reading configs, and the flags and overrides that a command lays over them."""

import os
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from preflight.inputs.documents import Document, parse_document
from preflight.inputs.files import read_text
from preflight.job.builder import in_doubt
from preflight.job.invocation import Invocation, plain_name
from preflight.job.merge import merge
from preflight.job.native import is_native, read_settings
from preflight.job.scope import Scope, is_unresolved
from preflight.records.errors import InputError
from preflight.records.job import Job
from preflight.records.source import Source
from preflight.records.spec import JobSpec, Note, Spelling

_DEEPSPEED_FLAGS = ("deepspeed", "deepspeed_config", "deepspeed_config_file", "ds_config")
_NUMBER_FLAGS = {"b": "batch_size", "j": "workers"}  # as in torchvision's and timm's scripts


def read_config(
    path: str, overrides: Sequence[str] = (), scope: Scope | None = None, text: str | None = None
) -> JobSpec:
    """`overrides` are the `key=value` words of a launch command. `text` is the file's, where it was read already."""
    text = read_text(path) if text is None else text
    if path.endswith(".py"):
        raise InputError(
            f"{path}: Python is never run, so it cannot be a config; give the launch command after `--` "
            "and what it lacks with --set, or use `preflight measure`"
        )
    spec = read_document(parse_document(text, path), overrides)
    return merge(JobSpec(folders=(os.path.dirname(path) or ".",)), spec)


def read_document(document: Document, overrides: Sequence[str]) -> JobSpec:
    path, data = document.path, document.data
    if not isinstance(data, dict) or not data:
        raise InputError(f"{path}: this is not a training config: it holds no keys; is it the right file?")
    theirs = {key: value for key, value in data.items() if not _is_ours(key)}
    ours = _own_section(data, path)
    if theirs and not is_native(theirs):
        from preflight.job.dialects import read_foreign

        foreign = read_foreign(document._replace(parts=(theirs, *document.parts[1:])), overrides, bool(ours.settings))
        return merge(foreign, ours)
    if document.repeated:
        raise InputError(f"{path}: {document.repeated[0]} is given twice; keep one")
    if len(document.parts) > 1:
        raise InputError(f"{path}: holds {len(document.parts)} YAML documents; remove the `---` between them")
    source = Source("job file", file=path)
    return replace(merge(JobSpec(read_settings(theirs, source)), ours), sources=(source,))


def _is_ours(key: str) -> bool:
    return key.lower().partition(".")[0] == "preflight"


def _own_section(data: Mapping[str, Any], path: str) -> JobSpec:
    section: dict[str, Any] = {}
    for key in filter(_is_ours, data):
        if "." in key:
            section[key.partition(".")[2]] = data[key]
        elif isinstance(data[key], dict):
            section |= data[key]
        elif data[key] is not None:
            raise InputError(f"{path}: preflight must hold job keys, such as `preflight: {{model.params: 8B}}`")
    return JobSpec(read_settings(section, Source("job file", "preflight", path)))


def load_named(path: str, scope: Scope) -> tuple[Document | None, tuple[Note, ...]]:
    """Open a config that a command names. One that cannot be read is a note: the command may still be right."""
    try:
        place, text = scope.read(path)
        return parse_document(text, place), ()
    except InputError as error:
        missing = scope.find(path) is None
        fix = "pass a copy of it with --config" if missing else "correct the file"
        if missing and not scope.in_container:
            fix = "check the path, or " + fix
        return None, (Note(f"the command's config was not read: {error}", fix, is_undecided=missing),)


def read_named(document: Document, overrides: Sequence[str], scope: Scope) -> JobSpec:
    """Read a config that a command names. One that is no training config is a note."""
    try:
        spec = read_document(document, overrides)
    except InputError as error:
        return JobSpec(notes=(Note(f"the command's config was not used: {error}"),))
    return merge(JobSpec(folders=(os.path.dirname(document.path) or ".",)), spec)


def read_invocation(call: Invocation, scope: Scope) -> JobSpec:
    """Return what a program's configs, flags and overrides say about the job."""
    spec = _read_configs(call, scope)
    is_config_unread = bool(call.configs) and not spec.sources
    if not any(source.kind == "config" for source in spec.sources):  # no config took the flags in
        spec = merge(spec, _read_flags(call, scope.located(os.path.basename(call.program))))
    spec = merge(_read_deepspeed_config(call, spec, scope), spec)
    return in_doubt(spec) if is_config_unread else spec


def _read_configs(call: Invocation, scope: Scope) -> JobSpec:
    """Beside a config, a flag is an override of the key with its name."""
    overrides = [f"{name}={_text(values)}" for name, values in _settings_flags(call).items()]
    specs = []
    for path in call.configs:
        if path.endswith(".py"):
            specs.append(JobSpec(notes=(Note(f"{path} is a config in Python, which is never run or read"),)))
            continue
        document, notes = load_named(path, scope)
        specs.append(read_named(document, [*overrides, *call.overrides], scope) if document else JobSpec(notes=notes))
    return merge(*specs)


def _settings_flags(call: Invocation) -> dict[str, list[str]]:
    flags = {}
    for name, values in call.flags.items():
        if name in _NUMBER_FLAGS and values and values[-1].isdigit():
            flags[_NUMBER_FLAGS[name]] = values[-1:]
        elif not re.fullmatch(r"(job\.)?(config|cfg)(_\w+)?|[a-z]|base|c[npd]", plain_name(name)):
            flags[name] = values
    return flags


def _text(values: list[str]) -> str:
    return "true" if not values else values[0] if len(values) == 1 else f"[{', '.join(values)}]"


def _read_flags(call: Invocation, where: str) -> JobSpec:
    from preflight.job.dialects import read_flags
    from preflight.job.dialects.toolkit.tree import typed

    flags = {name: _text(values) for name, values in _settings_flags(call).items()}
    words = {name.lstrip("+"): value for name, _, value in (word.partition("=") for word in call.overrides)}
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


def _read_deepspeed_config(call: Invocation, so_far: JobSpec, scope: Scope) -> JobSpec:
    """Unless the reader of the flags has followed it already."""
    path = next(
        (value for value in call.values(*_DEEPSPEED_FLAGS) if value.endswith(".json") or is_unresolved(value)),
        None,
    )
    said = [*(setting.source.file for setting in so_far.settings.values()), *(note.text for note in so_far.notes)]
    if not path or any(os.path.basename(path) in text for text in said):
        return JobSpec()
    document, notes = load_named(path, scope)
    return read_named(document, (), scope) if document else JobSpec(notes=notes)
