"""A job with every key settled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from preflight.records import keys
from preflight.records.reading import Origin, Reading, Setting


@dataclass(frozen=True)
class Job:
    """Its keys by section, and where each value came from."""

    launch: keys.Launch
    model: keys.Model
    train: keys.Train
    optimizer: keys.Optimizer
    dataset: keys.Dataset
    loader: keys.Loader
    requires: keys.Requires
    resources: keys.Resources
    measured: keys.Measured
    settings: Mapping[str, Setting]  # every key that has a value, defaults included
    reading: Reading
    uses_cuda: bool

    @classmethod
    def of(cls, settings: Mapping[str, Setting], reading: Reading, uses_cuda: bool) -> Job:
        values: dict[str, dict[str, Any]] = {section: {} for section in keys.SECTIONS}
        for key, setting in settings.items():
            section, dot, name = key.partition(".")
            if dot:
                values[section][name] = setting.value
        sections = {section: record(**values[section]) for section, record in keys.SECTIONS.items()}
        return cls(**sections, settings=settings, reading=reading, uses_cuda=uses_cuda)

    @property
    def is_described(self) -> bool:
        """False when only the machine is being checked."""
        return bool(self.reading.sources)

    @property
    def inside_rank(self) -> bool:
        return self.reading.local_rank is not None

    @property
    def world_size(self) -> int:
        return self.launch.nproc * self.launch.nnodes

    @property
    def uses_nccl(self) -> bool:
        return self.uses_cuda and self.launch.backend == "nccl" and self.world_size > 1

    def value(self, key: str) -> Any:
        setting = self.settings.get(key)
        return setting.value if setting else None

    def origin(self, key: str) -> Origin:
        setting = self.settings.get(key)
        return setting.origin if setting else "default"

    def is_certain(self, key: str) -> bool:
        """Whether a failure may rest on this value. A guess never is, nor our default for someone else's file."""
        origin = self.origin(key)
        return origin != "guessed" and not (origin == "default" and self.reading.foreign)

    def with_values(self, changes: Mapping[str, Any]) -> Job:
        """A variant for bounding an estimate: origins stay, and nothing is settled again."""
        changed = {key: Setting(value, self.origin(key), "") for key, value in changes.items()}
        return Job.of({**self.settings, **changed}, self.reading, self.uses_cuda)

    def on_gpu(self) -> Job:
        return replace(self, uses_cuda=True)
