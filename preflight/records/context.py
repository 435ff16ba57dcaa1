"""All that a check may look at."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, field
from functools import cached_property
from typing import Any

from preflight.records.capacity import Capacity, MemoryKind, capacity_of, gpus_in_use
from preflight.records.estimate import Estimates
from preflight.records.gpu import Gpu
from preflight.records.job import Job
from preflight.records.live import Outcome
from preflight.records.machine import Machine
from preflight.records.measurement import Measurement
from preflight.records.record import record
from preflight.records.sizes import Sizes
from preflight.records.timing import Timing

PYTHON = "machine.python"


@record
class Context:
    """The one argument of a check."""

    _: KW_ONLY
    job: Job
    machine: Machine  # as the job will find it: with `launch.env` and `resources.*` applied
    node: Machine  # as it was probed or described, before the job asked anything of it
    estimates: Estimates
    sizes: Sizes
    live: tuple[Outcome, ...] | None  # None without `--live`
    measurement: Measurement | None  # of this job, by `preflight measure`: just now, or a kept one
    is_local: bool  # the machine is the one that we are on
    runs_elsewhere: bool  # this machine only submits the job, so its hardware was set aside as unknown
    is_trial: bool  # made by `what_if`: only verdicts are wanted, so searching for fixes is wasted
    measure_command: str  # the line that would measure this job
    # Takes the changes, and the memories whose `expected` and `high` are all that is wanted; None is everything.
    _retry: Callable[[Mapping[str, Any], tuple[MemoryKind, ...] | None], Context] = field(repr=False, compare=False)
    _time: Callable[[Context], Timing | None] = field(repr=False, compare=False)

    @cached_property
    def time(self) -> Timing | None:
        """How long a step and the whole run take, or None if that is unknown."""
        return self._time(self)

    @property
    def gpus_in_use(self) -> tuple[Gpu, ...]:
        """The GPUs that get a rank."""
        return gpus_in_use(self.job, self.machine)

    def capacity(self, kind: MemoryKind) -> Capacity | None:
        """Return what `host`, `shm` or `gpu` memory offers the job, or None if that is unknown."""
        return capacity_of(kind, self.job, self.machine)

    def is_certain(self, name: str) -> bool:
        """Say whether a failure may rest on this job key, or on `machine.python`: the environment that was read."""
        if name == PYTHON:
            return not self.machine.python.guessed and not self.runs_elsewhere
        return self.job.is_certain(name)

    def what_if(self, changes: Mapping[str, Any]) -> Context:
        """Return the same machine with these job keys changed, estimated again."""
        return self._retry(changes, None)

    def sketch(self, changes: Mapping[str, Any], *kinds: MemoryKind) -> Context:
        """Do as `what_if`, for a search: only these memories are estimated, and their `low` is not to be trusted."""
        return self._retry(changes, kinds)
