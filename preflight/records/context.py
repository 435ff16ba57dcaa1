"""All that a check may look at."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from preflight.records.estimate import Estimates
from preflight.records.job import Job
from preflight.records.live import Outcome
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes


@dataclass(frozen=True)
class Context:
    """The one argument of a check."""

    job: Job
    machine: Machine  # as the job will find it: with `launch.env` and `resources.*` applied
    node: Machine  # as it was probed or described, before the job asked anything of it
    estimates: Estimates
    is_local: bool  # the machine is the one that we are on
    sizes: Sizes
    live: tuple[Outcome, ...] | None  # None without `--live`
    runs_elsewhere: bool  # this machine only submits the job, so its hardware was set aside as unknown
    is_trial: bool  # made by `what_if`: only verdicts are wanted, so searching for fixes is wasted
    _retry: Callable[[Mapping[str, Any]], Context] = field(repr=False, compare=False)

    def is_certain(self, name: str) -> bool:
        """Say whether a failure may rest on this job key, or on `machine.python`: the environment that was read."""
        if name == "machine.python":
            return not self.machine.python.guessed and not self.runs_elsewhere
        return self.job.is_certain(name)

    def what_if(self, changes: Mapping[str, Any]) -> Context:
        """The same machine with these job keys changed, estimated again."""
        return self._retry(changes)
