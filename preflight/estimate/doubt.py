"""Lowering `low` for all that is only a guess, so that no guess can fail a job and no formula has to care."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from preflight.estimate.parameters import parameters
from preflight.records.estimate import Estimate
from preflight.records.job import Job
from preflight.records.key import Either, Resource
from preflight.records.keys import KEYS
from preflight.records.sizes import Sizes

Formula = Callable[[Job, Sizes], Estimate | None]


def bounded(resource: Resource, job: Job, sizes: Sizes, formula: Formula, gpus: int) -> Estimate | None:
    """Apply a formula, with `low` taken from the cheapest reading of the job's guesses.

    `gpus` is how many the job could be spread over, where nothing tells its number of ranks.
    """
    estimate = formula(job, sizes)
    if estimate is None:
        return None
    low = estimate.low
    for changes in _cheap_readings(resource, job, gpus):
        cheaper = formula(job.with_values(changes), _without_dropped(sizes, changes))
        low = min(low, cheaper.low if cheaper else 0)
    model = sizes.model
    is_guess = resource != "shm" and model is not None and model.guessed and model.parameters == parameters(job, sizes)
    return replace(estimate, low=low, is_guess=is_guess)


def _cheap_readings(resource: Resource, job: Job, gpus: int) -> list[dict[str, Any]]:
    """Return the changes that put each guess at its cheapest: two sets, where a guess has two candidates."""
    first: dict[str, Any] = {}
    second: dict[str, Any] = {}
    for name, cheapest in _cheapest_values(resource).items():
        if name in job.guesses:
            first[name], second[name] = cheapest if isinstance(cheapest, Either) else (cheapest, cheapest)
    if resource == "gpu" and "launch.nproc" in job.guesses and gpus > job.launch.nproc:
        first["launch.nproc"] = gpus
        if "model.device_map" not in job.guesses:  # which spreads the model only from a single rank
            second["launch.nproc"] = gpus
    readings = [first] if first == second else [first, second]
    changes = ({name: value for name, value in one.items() if job.value(name) != value} for one in readings)
    return [one for one in changes if one]


@cache
def _cheapest_values(resource: Resource) -> dict[str, Any]:
    return {name: key.cheapest[resource] for name, key in KEYS.items() if resource in key.cheapest}


def _without_dropped(sizes: Sizes, changes: dict[str, Any]) -> Sizes:
    """A file that is only guessed to be the model or the dataset counts for nothing."""
    if "model.path" in changes:
        sizes = sizes._replace(model=None)
    if "model.checkpoint" in changes:
        sizes = sizes._replace(checkpoint=None)
    if "dataset.path" in changes:
        sizes = sizes._replace(dataset=None)
    return sizes
