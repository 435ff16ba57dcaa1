"""Configs that a command names. One that cannot be read is a note: the command may still be right."""

import os
from collections.abc import Sequence
from dataclasses import replace

from preflight.inputs.documents import Document, parse_document
from preflight.job.commands.manifests import is_manifest
from preflight.job.configs import read_document
from preflight.job.merge import merge
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.spec import JobSpec, Note


def load_named(path: str, scope: Scope) -> tuple[Document | None, tuple[Note, ...]]:
    try:
        place, text = scope.read(path)
        return parse_document(text, place), ()
    except InputError as error:
        missing = scope.find(path) is None
        fix = "pass a copy of it with --config" if missing else "correct the file"
        if missing and not scope.in_container:
            fix = "check the path, or " + fix
        return None, (Note(f"the command's config was not read: {error}", fix),)


def read_named(document: Document, overrides: Sequence[str]) -> JobSpec:
    if is_manifest(document):  # its command could name it again
        return JobSpec()
    try:
        spec = read_document(document, overrides)
    except InputError as error:
        return JobSpec(notes=(Note(f"the command's config was not used: {error}"),))
    return merge(JobSpec(folders=(os.path.dirname(document.path) or ".",)), spec)


def in_doubt(spec: JobSpec) -> JobSpec:
    """No default proves anything, theirs or ours, where a file or an argument that we cannot see may replace it."""
    settings = {
        key: setting._replace(origin="default") if setting.origin == "framework" else setting
        for key, setting in spec.settings.items()
    }
    return replace(spec, settings=settings)
