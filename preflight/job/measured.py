"""The job file that `measure` writes: what it notes about the job, and how a later check uses it."""

import hashlib
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from preflight.estimate.measured import changed_settings, is_watched
from preflight.inputs.files import read_text
from preflight.records.errors import InputError
from preflight.records.spec import JobSpec, Note, Setting

AGAIN = "run `preflight measure` again"
DIGEST_LETTERS = 16

_SURROUNDINGS = ("launch.device", "launch.backend", "launch.launcher")  # the user may know better than one run


def given_values(spec: JobSpec, seen: Mapping[str, Any]) -> dict[str, Any]:
    """What the configs and the command said. A flag of ours that the script did not follow counts as a change."""
    return {
        key: setting.value
        for key, setting in spec.settings.items()
        if is_watched(key)
        and setting.origin != "default"
        and setting.value is not None
        and not (key in seen and setting.source.kind == "option")
    }


def digests(paths: Iterable[str]) -> dict[str, str]:
    """Of those that can be read. They show a change to a setting that preflight does not understand."""
    found = {}
    for path in paths:
        with suppress(InputError):
            found[path] = _digest(read_text(path))
    return found


def command_digest(argv: Sequence[str]) -> str:
    """Not the arguments themselves, which may hold a token."""
    return _digest(shlex.join(argv))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:DIGEST_LETTERS]


def with_seen(spec: JobSpec) -> JobSpec:
    """What the script really did replaces what was read about it, wherever that has not changed since."""
    source = next(setting.source for key, setting in spec.settings.items() if key.startswith("measured."))
    given, settings = spec.value("measured.given") or {}, dict(spec.settings)
    for key, value in (spec.value("measured.seen") or {}).items():
        old = settings.get(key)
        is_open = old is None or old.origin == "default" or (old.origin == "guessed" and key in _SURROUNDINGS)
        is_same = old is not None and old.value == given.get(key) and old.value not in (value, "auto")
        is_confirmed = old is not None and old.origin == "guessed" and old.value == value
        if is_open or is_same or is_confirmed:
            settings[key] = Setting(value, "measured", source)
    return replace(spec, settings=settings)


def recall(spec: JobSpec, command: Sequence[str]) -> JobSpec:
    """A kept measurement, which counts as a guess if the job is no longer the one that was measured."""
    spec = with_seen(spec)
    files = spec.value("measured.files") or {}
    changes = [
        *changed_settings(spec),
        *(["the script's arguments"] if _is_another_command(command, spec.value("measured.command")) else []),
        *(path for path, digest in digests(files).items() if digest != files[path]),
    ]
    if not changes:
        return spec
    guesses = {key: old._replace(origin="guessed") for key, old in spec.settings.items() if key.startswith("measured.")}
    note = Note(f"the measurement is only a guess: {', '.join(changes)} changed", AGAIN)
    return replace(spec, settings={**spec.settings, **guesses}, notes=(*spec.notes, note))


def _is_another_command(command: Sequence[str], measured: str | None) -> bool:
    if not command or not measured:
        return False
    from preflight.job.commands.launchers import split_command

    try:
        return command_digest(split_command(command).argv) != measured
    except InputError:  # a job script hides the line; its settings are compared all the same
        return False
