"""Widening an estimate for what we only guessed or do not model, so that neither can fail a job alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from preflight.estimate.parameters import parameters
from preflight.records.estimate import Estimate
from preflight.records.job import Job
from preflight.records.key import Resource
from preflight.records.keys import KEYS
from preflight.records.sizes import Sizes


def bounded(
    resource: Resource, job: Job, sizes: Sizes, formula: Callable[[Job, Sizes], Estimate | None], gpus: int = 0
) -> Estimate | None:
    """`gpus` is how many the job could be spread over, where nothing tells its number of ranks."""
    estimate = formula(job, sizes)
    if estimate is None:
        return None
    if changes := _cheapest_reading(resource, job):
        cheapest = formula(job.with_values(changes), _without_dropped(sizes, changes))
        estimate = replace(estimate, low=min(estimate.low, cheapest.low if cheapest else 0))
    if gpus > job.launch.nproc and not job.is_certain("launch.nproc"):
        spread = formula(job.with_values(changes | {"launch.nproc": gpus}), _without_dropped(sizes, changes))
        estimate = replace(estimate, low=min(estimate.low, spread.low if spread else 0))
    if resource == "shm":
        return estimate
    is_guess = bool(sizes.model and sizes.model.guessed and sizes.model.parameters == parameters(job, sizes))
    return replace(estimate, is_guess=is_guess)


def _cheapest_reading(resource: Resource, job: Job) -> dict[str, Any]:
    cheapest = {name: key.cheapest[resource] for name, key in KEYS.items() if resource in key.cheapest}
    return {name: value for name, value in cheapest.items() if job.value(name) != value and not job.is_certain(name)}


def _without_dropped(sizes: Sizes, changes: dict[str, Any]) -> Sizes:
    return sizes._replace(
        model=None if "model.path" in changes else sizes.model,
        checkpoint=None if "model.checkpoint" in changes else sizes.checkpoint,
        dataset=None if "dataset.path" in changes else sizes.dataset,
    )
