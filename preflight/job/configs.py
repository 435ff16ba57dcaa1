"""Reading one `--config` file, whatever kind it is."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from preflight.inputs.documents import Document, parse_document
from preflight.inputs.files import read_text
from preflight.job.commands import manifests
from preflight.job.merge import merge
from preflight.job.native import is_native, read_settings
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.source import Source
from preflight.records.spec import JobSpec


def read_config(path: str, overrides: Sequence[str] = (), scope: Scope | None = None) -> JobSpec:
    """`overrides` are the `key=value` words of a launch command, in the file's own key names."""
    text = read_text(path)
    if path.endswith(".py"):
        raise InputError(
            f"{path}: Python is never run, so it cannot be a config; give the launch command after `--` "
            "and what it lacks with --set, or use `preflight measure`"
        )
    if manifests.is_shell_script(path, text):
        from preflight.job.commands.manifests.scripts import read_shell_script

        spec = read_shell_script(path, text, scope or Scope())
    elif manifests.is_manifest(document := parse_document(text, path)):
        spec = manifests.read_manifest(document, scope or Scope())
    else:
        spec = read_document(document, overrides)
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
