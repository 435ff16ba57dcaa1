"""Finding the kept measurement of a job, and naming what has changed since it was taken."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta, timezone

from preflight.estimate.placement import place
from preflight.job.measured import command_digest, recall
from preflight.records.cards import find_card
from preflight.records.errors import InputError
from preflight.records.machine import Machine
from preflight.records.measurement import Measurement
from preflight.records.needs import normalized
from preflight.records.request import Request
from preflight.records.spec import JobSpec
from preflight.remembered.entry import SOURCE, CacheEntry, digest, files_of, script_of, stamp, variables_of

MOST_AGE = timedelta(days=30)  # data that the script finds for itself changes unseen


def best_match(texts: Iterable[str], request: Request, spec: JobSpec, machine: Machine) -> JobSpec:
    """Return the job with the measurement that differs least from it. `texts` are the entries, newest first."""
    machine, _ = place(machine, spec, request)
    candidates = []
    for text in texts:
        with suppress(InputError, KeyError, TypeError, ValueError):
            entry = CacheEntry.from_json(text)
            if _is_same_job(entry, request, spec):
                candidates.append(_recall(entry, request, spec, machine))
                if not any(_distance(candidates[-1])):
                    break
    return min(candidates, key=_distance, default=spec)


def _distance(spec: JobSpec) -> tuple[int, bool]:
    assert spec.measurement
    return len(spec.measurement.changes), not spec.measurement.finished


def _is_same_job(entry: CacheEntry, request: Request, spec: JobSpec) -> bool:
    if entry.directory != os.getcwd():
        return False
    if entry.script and (script := script_of(spec)):
        return script == entry.script
    return _is_same_command(entry, request) or not files_of(request, spec).isdisjoint(entry.files)


def _is_same_command(entry: CacheEntry, request: Request) -> bool:
    if not request.command:
        return False
    program = entry.measurement.command
    return digest(request.command) == entry.command or (bool(program) and command_digest(request.command) == program)


def _recall(entry: CacheEntry, request: Request, spec: JobSpec, machine: Machine) -> JobSpec:
    seen = entry.measurement
    changes = [*_changes_to_job(entry, request, spec), *_changes_to_machine(seen, machine)]

    def touched(files: Mapping[str, str]) -> dict[str, str]:
        return {path: value for path, value in files.items() if stamp(path) != entry.stamps.get(path)}

    to_compare = replace(seen, files=touched(seen.files), modules=touched(seen.modules))
    changes += [path for path in (*to_compare.files, *to_compare.modules) if not os.path.isfile(path)]
    recalled = recall(spec, to_compare, request.command, changes)
    assert recalled.measurement
    recalled = replace(recalled, measurement=replace(recalled.measurement, files=seen.files, modules=seen.modules))
    return _with_guesses(recalled, request, machine)


def _changes_to_job(entry: CacheEntry, request: Request, spec: JobSpec) -> Iterator[str]:
    """Name the changes that `recall` does not look for."""
    if not request.command:
        named = (source.file for source in spec.sources if source.kind in ("config", "command") and source.file)
        yield from dict.fromkeys(path for path in named if os.path.realpath(path) not in entry.files)
    else:
        if not (entry.measurement.command and command_digest(request.command)) and not _is_same_command(entry, request):
            yield "the command"
        variables = variables_of(request)
        names = sorted({*variables, *entry.variables})
        yield from (f"${name}" for name in names if variables.get(name) != entry.variables.get(name))
    yield from (path for path, then in entry.data.items() if stamp(path) != then)
    if taken_at := entry.measurement.taken_at:
        age = datetime.now(timezone.utc) - datetime.fromisoformat(taken_at.replace("Z", "+00:00"))
        if age > MOST_AGE:
            yield f"the date (by {age.days} days)"


def _changes_to_machine(seen: Measurement, machine: Machine) -> Iterator[str]:
    installed = {"torch": machine.torch.version, **(machine.packages or {})}
    for name, then in seen.libraries.items():
        now = installed.get(normalized(name))
        if now and _differs(then, now):
            yield f"{name} ({then} to {now})"
    cards = [gpu.name for gpu in machine.visible_gpus or () if gpu.name]
    if seen.card and cards and _kind(seen.card) not in map(_kind, cards):
        yield f"the card ({seen.card} to {cards[0]})"


def _differs(then: str, now: str) -> bool:
    """`2.8.0` may stand for `2.8.0+cu128`, and `4.1` in a machine file for `4.1.0`."""
    if then == now:
        return False
    from packaging.version import InvalidVersion, Version

    if "+" not in then or "+" not in now:
        then, now = then.partition("+")[0], now.partition("+")[0]
    try:
        return Version(then) != Version(now)
    except InvalidVersion:
        return then != now


def _kind(name: str) -> str:
    card = find_card(name)
    return card.name if card else name


def _with_guesses(spec: JobSpec, request: Request, machine: Machine) -> JobSpec:
    """Nobody asked for this measurement, so what it saw may fail the job only where it must hold again."""
    assert spec.measurement
    has_changed = bool(spec.measurement.changes)
    doubtful = []
    if has_changed or not request.command:  # this launch may have fewer ranks
        doubtful += [key for key in ("launch.nproc", "launch.nnodes") if spec.value(key) != 1]
    if has_changed or machine.visible_gpus == ():  # without a GPU, the script may make do with the CPU
        doubtful += [key for key in ("launch.device", "launch.backend") if spec.value(key) in ("cuda", "nccl")]
    settings = dict(spec.settings)
    for key, setting in spec.settings.items():
        if key in doubtful and setting.source == SOURCE:
            settings[key] = setting._replace(origin="guessed")
    return replace(spec, settings=settings)
