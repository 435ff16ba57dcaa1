"""Laying a measurement over a job, and telling whether the job is still the one that was measured."""

import hashlib
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from preflight.inputs.files import read_text
from preflight.job.measurement_file import read_measurement
from preflight.records.errors import InputError
from preflight.records.measurement import PREFIX, Measurement, is_watched
from preflight.records.spec import JobSpec, Note, Setting

AGAIN = "run `preflight measure` again"
DIGEST_LETTERS = 16

_SURROUNDINGS = ("launch.device", "launch.backend", "launch.launcher")  # the user may know better than one run


def lift_measurement(spec: JobSpec, command: Sequence[str]) -> JobSpec:
    """Turn the `measured.*` keys that job files and `--set` gave into the job's measurement."""
    written = {key.removeprefix(PREFIX): one for key, one in spec.settings.items() if key.startswith(PREFIX)}
    source = next(iter(written.values())).source
    measurement = read_measurement({name: setting.value for name, setting in written.items()}, source)
    settings = {key: one for key, one in spec.settings.items() if not key.startswith(PREFIX)}
    return recall(replace(spec, settings=settings), measurement, command)


def recall(spec: JobSpec, measurement: Measurement, command: Sequence[str], changes: Sequence[str] = ()) -> JobSpec:
    """Use a kept measurement, as a guess if anything has changed since. `changes` are those that the caller found."""
    has_other_arguments, notes = _has_other_arguments(command, spec, measurement), spec.notes
    spec = with_measurement(spec, measurement)
    found = list(measurement.changed_settings(spec.settings))
    if has_other_arguments:
        found.append("the script's arguments")
    then = {**measurement.files, **measurement.modules}
    found += [path for path, digest in digests(then).items() if digest != then[path]]
    found += changes
    if not found:
        return spec
    note = Note(f"the measurement is only a guess: {', '.join(found)} changed", AGAIN, is_undecided=True)
    return replace(spec, measurement=replace(measurement, changes=tuple(found)), notes=(*notes, note))


def with_measurement(spec: JobSpec, measurement: Measurement) -> JobSpec:
    """Attach a measurement. What the script really did replaces what was read, unless that was edited since."""
    settings = dict(spec.settings)
    for key, value in measurement.seen.items():
        if _gives_way(key, settings.get(key), value, measurement.given):
            settings[key] = Setting(value, "measured", measurement.source)
    notes = tuple(note for note in spec.notes if not (note.is_undecided and measurement.is_complete))
    if spec.launch_count > 1 and measurement.is_complete:
        text = f"of {spec.launch_count} launch commands, only the first to train was measured"
        notes += (Note(text, "measure the largest by its own command", is_undecided=True),)
    return replace(spec, settings=settings, measurement=measurement, notes=notes)


def _gives_way(key: str, read: Setting | None, seen: Any, given: Mapping[str, Any]) -> bool:
    if read is None or read.origin == "default":
        return True
    if read.origin == "guessed" and (key in _SURROUNDINGS or read.value == seen):
        return True
    is_unedited = read.value == given[key] if key in given else read.source.kind == "script"
    return is_unedited and read.value not in (seen, "auto")


def given_values(spec: JobSpec, seen: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the configs and the command said. An option of ours that the script did not follow is a change."""
    return {
        key: setting.value
        for key, setting in spec.settings.items()
        if is_watched(key)
        and setting.origin != "default"
        and setting.value is not None
        and not (key in seen and setting.source.kind == "option")
    }


def digests(paths: Iterable[str]) -> dict[str, str]:
    """Return a digest of each file that can be read. It shows a change that preflight does not understand."""
    found = {}
    for path in paths:
        with suppress(InputError):
            found[path] = _digest(read_text(path))
    return found


def command_digest(command: Sequence[str], apart_from: Setting | None = None) -> str | None:
    """Return a digest of the script and its arguments, or None where a job script hides them."""
    from preflight.job.commands.launchers import split_command

    try:
        argv = split_command(command).argv
    except InputError:
        return None
    left_out = find_flag(argv, apart_from) if apart_from else ()
    return _digest(shlex.join(word for at, word in enumerate(argv) if at not in left_out))


def batch_setting(spec: JobSpec) -> Setting | None:
    """Return what sets the batch, whether for one rank or for all."""
    return spec.settings.get("train.batch_size") or spec.settings.get("train.global_batch_size")


def find_flag(words: Sequence[str], setting: Setting) -> range:
    """Return the places of the one or two words that gave this setting. Empty if they are not there."""

    def bare(flag: str) -> str:
        return flag.lstrip("-+").replace("-", "_")

    for at, word in enumerate(words):
        name, equals, text = word.partition("=")
        value = text if equals else "".join(words[at + 1 : at + 2])
        if bare(name) == bare(setting.source.name) and value == str(setting.value):
            return range(at, at + 1 if equals else at + 2)
    return range(0)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:DIGEST_LETTERS]


def _has_other_arguments(command: Sequence[str], spec: JobSpec, measurement: Measurement) -> bool:
    """Another batch is named as a changed key, and a measurement scales to it."""
    if not command or not measurement.command or command_digest(command) in (measurement.command, None):
        return False
    return command_digest(command, apart_from=batch_setting(spec)) != measurement.command_but_batch
