"""The job keys of a measured job: as they were given, and as the script really used them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from preflight.records.machine import Machine
from preflight.records.measurement import Measurement, is_watched
from preflight.records.request import Request
from preflight.records.settings import Note, Setting
from preflight.records.spec import JobSpec

_SURROUNDINGS = ("launch.device", "launch.backend", "launch.launcher")  # the user may know better than one run


def with_observed_settings(spec: JobSpec, measurement: Measurement) -> JobSpec:
    """Put what the script really did in place of what was read. After an edit, that only fills gaps, as a guess."""
    settings = dict(spec.settings)
    for key, value in measurement.observed_settings.items():
        read = settings.get(key)
        if measurement.changes.edits:
            if read is None or read.origin == "default":
                settings[key] = Setting(value, "guessed", measurement.source)
        elif _measurement_overrides(key, read, value, measurement.fingerprint.given_settings):
            settings[key] = Setting(value, "measured", measurement.source)
    notes = spec.notes
    if measurement.is_complete:
        notes = tuple(note for note in notes if not note.is_undecided)
    if measurement.is_complete and spec.launch_count > 1:
        text = f"of {spec.launch_count} launch commands, only the first to train was measured"
        notes += (Note(text, "measure the largest by its own command", is_undecided=True),)
    return replace(spec, settings=settings, notes=notes)


def _measurement_overrides(key: str, read: Setting | None, observed: Any, given: Mapping[str, Any]) -> bool:
    if read is None or read.origin == "default":
        return True
    if read.origin == "guessed" and (key in _SURROUNDINGS or read.value == observed):
        return True
    if key == "train.steps" and read.source.kind in ("command", "config"):  # a new value there would show as an edit
        return bool(read.value != observed)
    is_unedited = read.value == given[key] if key in given else read.source.kind == "script"
    return is_unedited and read.value not in (observed, "auto")


def with_launch_in_doubt(spec: JobSpec, measurement: Measurement, request: Request, machine: Machine) -> JobSpec:
    """Mark the measured rank count and device as guesses where this launch may differ from that one."""
    has_changed = bool(measurement.changes.to_the_job)
    is_asked_for = bool(spec.measured)  # a job file that holds it describes that very launch
    doubtful = []
    if has_changed or not (request.command or is_asked_for):
        doubtful += [key for key in ("launch.nproc", "launch.nnodes") if spec.value(key) != 1]
    if has_changed or (machine.visible_gpus == () and not is_asked_for):  # the script may make do with the CPU
        doubtful += [key for key in ("launch.device", "launch.backend") if spec.value(key) in ("cuda", "nccl")]
    settings = dict(spec.settings)
    for key in doubtful:
        if key in settings and settings[key].origin == "measured":
            settings[key] = settings[key]._replace(origin="guessed")
    return replace(spec, settings=settings)


def given_settings(settings: Mapping[str, Setting], observed: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the configs and the command said. An option of ours that the script did not follow is a change."""
    given = {}
    for key, setting in settings.items():
        is_overruled = key in observed and setting.source.kind == "option"
        if is_watched(key) and setting.origin != "default" and setting.value is not None and not is_overruled:
            given[key] = setting.value
    return given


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
    # The setting bears the flag's long name, but the user may have typed `-b`.
    value = str(setting.value)
    short = [
        at for at, word in enumerate(words[:-1]) if re.fullmatch("-[A-Za-z]{1,3}", word) and words[at + 1] == value
    ]
    return range(short[0], short[0] + 2) if len(short) == 1 and setting.source.kind == "command" else range(0)
