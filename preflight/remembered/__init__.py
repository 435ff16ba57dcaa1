"""Measurements that are kept in the user's cache, so that later checks of the same job are exact and instant.

The cache is only ever a help: whatever is wrong with it, a check goes on as if it were empty.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from preflight.inputs.deadline import Stalled, within
from preflight.remembered import store

if TYPE_CHECKING:
    from preflight.records.machine import Machine
    from preflight.records.measurement import Measurement
    from preflight.records.request import Request
    from preflight.records.spec import JobSpec

CACHE_SECONDS = 2.0  # a home folder may lie on a stalled mount


def remember(request: Request, spec: JobSpec, measurement: Measurement, cannot_fit: bool = False) -> bool:
    """Keep a measurement of this job, and say whether it was kept. `spec` is the job as it was read before the run.

    A run that did not finish is kept only if it showed that the job `cannot_fit`. Any other end may not happen again.
    """
    from preflight.remembered.entry import CacheEntry

    if not measurement.finished and not cannot_fit:
        return False
    with suppress(OSError, Stalled):
        entry = CacheEntry.of(request, spec, measurement)
        within(5 * CACHE_SECONDS, lambda: store.save(entry.identity, entry.as_json()))
        return True
    return False


def with_remembered(request: Request, spec: JobSpec, machine: Machine) -> JobSpec:
    """Return the job with the kept measurement that suits it best, or as it is if there is none."""
    if request.fresh or spec.measurement or not (request.configs or request.command):
        return spec
    with suppress(OSError, Stalled):
        if texts := within(CACHE_SECONDS, store.load):
            from preflight.remembered.matching import best_match

            return best_match(texts, request, spec, machine)
    return spec
