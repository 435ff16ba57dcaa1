"""A job as it was read: values with their sources, before the machine has settled anything."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any

from preflight.records.job import Description, Job
from preflight.records.machine import Machine
from preflight.records.record import record
from preflight.records.settings import Setting

# Settings that depend on other files or on the machine. It is pure, and runs once the number of ranks is settled.
Rule = Callable[[Job, Machine], Mapping[str, Setting]]


@record
class JobSpec(Description):
    """What one source says about the job, or several of them after `job.merge`."""

    settings: Mapping[str, Setting] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    python: str | None = None  # the interpreter or launcher that the launch command names
    other_launches: tuple[JobSpec, ...] = ()  # that the same job script starts as well
    measured: Setting | None = None  # a job file's `measured` section, as it is written there

    @property
    def is_in_our_format(self) -> bool:
        """Whether job keys are all that describe it. Only then does a key that is left out mean our default."""
        kinds = {source.kind for source in self.sources} | {setting.source.kind for setting in self.settings.values()}
        return bool(kinds & {"option", "job file", "measurement"}) and not kinds & {"config", "command", "script"}

    def value(self, key: str) -> Any:
        """Return a key's value, or None if no source gave it one."""
        setting = self.settings.get(key)
        return setting.value if setting else None
