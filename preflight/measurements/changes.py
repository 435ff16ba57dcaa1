"""The one rule for what has changed since a measurement was taken, whether a job file or the cache kept it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta, timezone

from preflight.inputs.deadline import Stalled, within
from preflight.measurements import fingerprint
from preflight.measurements.settings import batch_setting, with_observed_settings
from preflight.records.cards import find_card
from preflight.records.machine import Machine
from preflight.records.measurement import Changes, Fingerprint, Measurement
from preflight.records.request import Request
from preflight.records.spec import JobSpec

MOST_AGE = timedelta(days=30)  # drivers, and data that is read over the network, change unseen
FILES_SECONDS = 2.0


def find_changes(measurement: Measurement, request: Request, spec: JobSpec, machine: Machine) -> Changes:
    """Compare a measurement with the job as it has been read, and with the machine that it will get."""
    taken = measurement.fingerprint
    try:
        files = within(FILES_SECONDS, lambda: list(_changed_files(taken, _folder_of(measurement))))
    except Stalled:
        files = ["perhaps its files, which do not answer,"]
    edits = (*_changed_launch(taken, request, spec), *files, *_changed_variables(taken.variables, request))
    settings = measurement.changed_settings(with_observed_settings(spec, measurement).settings)
    surroundings = (*_changed_machine(taken, machine), *_changed_variables(taken.library_variables, request))
    return Changes(edits, tuple(settings), surroundings)


def _changed_launch(taken: Fingerprint, request: Request, spec: JobSpec) -> Iterator[str]:
    if not request.command:
        if taken.directory == fingerprint.directory_digest():
            known = set(map(os.path.realpath, (*taken.digests, *taken.stamps)))
            named = {source.file for source in spec.sources if source.kind in ("config", "command") and source.file}
            yield from sorted(path for path in named if os.path.realpath(path) not in known)
        return
    command = fingerprint.command_digest(request.command)
    if not (command and taken.command):
        if taken.whole_command not in (None, fingerprint.digest(request.command)):
            yield "the command"
    elif command != taken.command:  # another batch is named as a changed key, and a measurement scales to it
        but_batch = fingerprint.command_digest(request.command, apart_from=batch_setting(spec))
        if but_batch != taken.command_but_batch:
            yield "the script's arguments"


def _folder_of(measurement: Measurement) -> str:
    """Return the folder that its relative paths start from. A job file may be checked from outside its project."""
    folder = os.path.dirname(measurement.source.file or "")
    with suppress(OSError):
        if folder and fingerprint.directory_digest(folder) == measurement.fingerprint.directory:
            return folder
    return os.curdir


def _changed_files(taken: Fingerprint, folder: str) -> Iterator[str]:
    """In another directory, as on another machine, times differ and a file may be missing with nothing changed."""
    is_same_place = taken.directory == fingerprint.directory_digest(folder)
    for name in {**taken.digests, **taken.stamps}:
        path = os.path.join(folder, name)
        stamp = fingerprint.stamp(path)
        if stamp == taken.stamps.get(name):
            continue
        if not stamp:
            has_changed = is_same_place
        elif name in taken.digests:
            has_changed = fingerprint.content_digest(path) != taken.digests[name]
        else:
            has_other_size = os.path.isfile(path) and stamp.split()[:1] != taken.stamps[name].split()[:1]
            has_changed = is_same_place or has_other_size
        if has_changed:
            yield name


def _changed_variables(taken: Mapping[str, tuple[str, ...]], request: Request) -> Iterator[str]:
    """Without a launch command, a variable that is not set here may yet be set there."""
    variables = fingerprint.launch_variables(request)
    for name, digests in taken.items():
        is_known = request.command or name in variables
        if is_known and fingerprint.value_digest(name, variables.get(name)) not in digests:
            yield f"${name}"


def _changed_machine(taken: Fingerprint, machine: Machine) -> Iterator[str]:
    for name, version in taken.libraries.items():
        installed = machine.package_version(name)
        if installed and _differs(version, installed):
            yield f"{name} ({version} to {installed})"
    cards = [gpu.name for gpu in machine.visible_gpus or () if gpu.name]
    if taken.card and cards and _kind(taken.card) not in map(_kind, cards):
        yield f"the card ({taken.card} to {cards[0]})"
    with suppress(TypeError, ValueError):  # the file gives no time, or a person has edited it
        age = datetime.now(timezone.utc) - datetime.fromisoformat((taken.taken_at or "").replace("Z", "+00:00"))
        if age > MOST_AGE:
            yield f"the date (by {age.days} days)"


def _differs(old: str, new: str) -> bool:
    """`2.8.0` may stand for `2.8.0+cu128`, and `4.1` in a machine file for `4.1.0`."""
    if old == new:
        return False
    from packaging.version import InvalidVersion, Version

    if "+" not in old or "+" not in new:
        old, new = old.partition("+")[0], new.partition("+")[0]
    try:
        return Version(old) != Version(new)
    except InvalidVersion:
        return old != new


def _kind(name: str) -> str:
    card = find_card(name)
    return card.name if card else name
