"""Reading configs, and the flags and overrides that a command lays over them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from preflight.inputs.documents import Document, parse_document
from preflight.inputs.files import read_text
from preflight.job.invocation import Invocation
from preflight.job.merge import merge
from preflight.job.native import is_native, read_settings, refuse_missing_space, without_measurement
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.settings import Note
from preflight.records.source import Source
from preflight.records.spec import JobSpec

MOST_SUBFOLDERS = 100


def read_config(
    path: str, overrides: Sequence[str] = (), scope: Scope | None = None, text: str | None = None
) -> JobSpec:
    """Read a config that the user named. `overrides` are `key=value` words; `text` is the file's, if it was read."""
    document = parse_document(read_text(path) if text is None else text, path)
    return _read_document(document, Invocation(program="", overrides=tuple(overrides)), scope or Scope())


def _read_document(document: Document, call: Invocation, scope: Scope) -> JobSpec:
    path, data = document.path, document.data
    measured = None
    if isinstance(data, dict):
        data, measured = without_measurement(data, Source("measurement", file=path))
    refuse_missing_space(data if isinstance(data, dict) else {"": data}, path)
    if not isinstance(data, dict) or not (data or measured):
        raise InputError(f"{path}: this is not a training config: it holds no keys; is it the right file?")
    theirs = {key: value for key, value in data.items() if not _is_ours(key)}
    ours = replace(_own_section(data, path), folders=(os.path.dirname(path) or ".",))
    ours = replace(ours, measured=measured or ours.measured)
    if theirs and not is_native(theirs):
        from preflight.job.dialects import read_foreign

        return merge(read_foreign(document._replace(parts=(theirs,)), call, scope, bool(ours.settings)), ours)
    if document.repeated:
        raise InputError(f"{path}: {document.repeated[0]} is given twice; keep one")
    if len(document.parts) > 1:
        raise InputError(f"{path}: holds {len(document.parts)} YAML documents; remove the `---` between them")
    source = Source("job file", file=path) if data or not measured else measured.source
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
    section, measured = without_measurement(section, Source("measurement", file=path))
    return JobSpec(read_settings(section, Source("job file", "preflight", path)), measured=measured)


def load_named(path: str, scope: Scope) -> tuple[Document | None, tuple[Note, ...]]:
    """Open a config that a command names. One that cannot be read is a note: the command may still be right."""
    try:
        place, text = scope.read(path)
        return parse_document(text, place), ()
    except InputError as error:
        text = f"the command's config was not read: {error}"
    if scope.find(path):  # Python, or a format of the script's own, may be right although we cannot parse it
        is_standard = path.lower().endswith((".yaml", ".yml", ".json", ".toml"))
        return None, (Note(text, "correct the file") if is_standard else Note(text),)
    if below := _in_a_subfolder(path, scope):
        return None, (Note(text, f"if {below} is meant, write that path", is_undecided=True),)
    lead = "" if scope.in_container else "check the path, or "
    return None, (Note(text, f"{lead}pass a copy of it with --config", is_undecided=True),)


def _in_a_subfolder(path: str, scope: Scope) -> str | None:
    """Some scripts search their project for a config, and others would die for want of it."""
    try:
        folders = sorted(os.listdir(scope.folders[0] or "."))[:MOST_SUBFOLDERS]
    except OSError:
        return None
    found = scope.find(*(os.path.join(folder, path) for folder in folders))
    return found and os.path.relpath(found, scope.folders[0] or ".")


def read_named(document: Document, overrides: Sequence[str], scope: Scope) -> JobSpec:
    """Read a config that a launcher names, with `key=value` words over it. One that is no config is a note."""
    return _read_named(document, Invocation(program="", overrides=tuple(overrides)), scope)


def _read_named(document: Document, call: Invocation, scope: Scope) -> JobSpec:
    try:
        return _read_document(document, call, scope)
    except InputError as error:
        return JobSpec(notes=(Note(f"the command's config was not used: {error}"),))


def read_invocation(call: Invocation, scope: Scope) -> JobSpec:
    """Return what a program's configs, flags and overrides, and its script's defaults, say about the job."""
    from preflight.job.builder import in_doubt

    spec = JobSpec()
    for number, path in enumerate(call.configs):
        document, notes = load_named(path, scope)
        own_call = replace(call, defaults={}) if number else call  # the defaults lie under the first config
        spec = merge(spec, _read_named(document, own_call, scope) if document else JobSpec(notes=notes))
    if any(source.kind == "config" for source in spec.sources):  # a config took the flags in
        return spec
    if call.flags or call.overrides or call.defaults or call.subcommand or call.trainer:
        from preflight.job.dialects import read_arguments

        spec = merge(spec, read_arguments(call, scope))
    return in_doubt(spec) if call.configs and not spec.sources else spec
