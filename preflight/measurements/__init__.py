"""Measurements that are kept, in a job file or in the user's cache, so that later checks are exact and instant.

The cache is only ever a help: whatever is wrong with it, a check goes on as if it were empty.
"""

from contextlib import suppress
from dataclasses import replace

from preflight.inputs.deadline import Stalled, within
from preflight.measurements import store
from preflight.records.machine import Machine
from preflight.records.measurement import Measurement
from preflight.records.request import Request
from preflight.records.spec import JobSpec

CACHE_SECONDS = 2.0  # a home folder may lie on a stalled mount


def remember(request: Request, spec: JobSpec, measurement: Measurement) -> bool:
    """Keep a measurement of this job in the cache, and say whether it was kept.

    A run that did not get through its first steps is kept only if it showed that the job cannot fit.
    """
    from preflight.measurements.cache import CacheEntry

    outcome = measurement.outcome
    if not (outcome.finished or outcome.stopped_early or measurement.gpu.ran_out_of):
        return False
    with suppress(OSError, Stalled):
        entry = CacheEntry.of(request, spec, measurement)
        within(5 * CACHE_SECONDS, lambda: store.save(entry.identity, entry.as_json()))
        return True
    return False


def recall(request: Request, spec: JobSpec, machine: Machine) -> Measurement | None:
    """Return the kept measurement that differs least from this job, with what has changed since it was taken.

    One in a job file comes before the cache. `machine` is the one that the job will get.
    """
    candidates = _from_job_file(spec) or _from_cache(request, spec)
    if not candidates:
        return None
    from preflight.measurements.changes import find_changes

    compared = []
    for measurement in candidates:
        compared.append(replace(measurement, changes=find_changes(measurement, request, spec, machine)))
        if not any(_distance(compared[-1])):
            break
    return min(compared, key=_distance)


def _from_job_file(spec: JobSpec) -> list[Measurement]:
    if not spec.measured:
        return []
    from preflight.measurements.file import read_measurement

    return [read_measurement(spec.measured.value, spec.measured.source)]


def _from_cache(request: Request, spec: JobSpec) -> list[Measurement]:
    if request.fresh or not (request.configs or request.command):
        return []
    with suppress(OSError, Stalled):
        if texts := within(CACHE_SECONDS, store.load):
            from preflight.measurements.cache import measurements_of

            return measurements_of(texts, request, spec)
    return []


def _distance(measurement: Measurement) -> tuple[int, int, bool, int]:
    changes = measurement.changes
    return len(changes.edits), len(changes.settings), not measurement.outcome.finished, len(changes.surroundings)
