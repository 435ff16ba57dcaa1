"""A job with every key settled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from preflight.records import keys
from preflight.records.source import Source
from preflight.records.spec import JobSpec, Origin, Setting


class Parallelism(NamedTuple):
    """How the ranks divide the work. `data × tensor × pipeline × context` is the number of ranks."""

    data: int  # ranks that see different samples
    shard: int  # ranks over which `train.strategy` spreads one copy of the state
    tensor: int
    pipeline: int
    context: int
    expert: int


@dataclass(frozen=True)
class Job:
    """Its keys by section, and where each value came from."""

    launch: keys.Launch
    model: keys.Model
    models: keys.Models
    generation: keys.Generation
    train: keys.Train
    optimizer: keys.Optimizer
    dataset: keys.Dataset
    loader: keys.Loader
    requires: keys.Requires
    resources: keys.Resources
    measured: keys.Measured
    settings: Mapping[str, Setting]  # every key that has a value, defaults included
    spec: JobSpec
    uses_cuda: bool

    @classmethod
    def of(cls, settings: Mapping[str, Setting], spec: JobSpec, uses_cuda: bool) -> Job:
        values: dict[str, dict[str, Any]] = {section: {} for section in keys.SECTIONS}
        for key, setting in settings.items():
            section, dot, name = key.partition(".")
            if dot:
                values[section][name] = setting.value
        sections = {section: record(**values[section]) for section, record in keys.SECTIONS.items()}
        return cls(**sections, settings=settings, spec=spec, uses_cuda=uses_cuda)

    @property
    def is_described(self) -> bool:
        """False when only the machine is being checked."""
        return bool(self.spec.sources)

    @property
    def inside_rank(self) -> bool:
        return self.spec.local_rank is not None

    @property
    def world_size(self) -> int:
        return self.launch.nproc * self.launch.nnodes

    @property
    def parallelism(self) -> Parallelism:
        """The degrees of each kind of parallelism. Context-parallel ranks hold the same weights, so they shard them."""
        train = self.train
        replicas = max(1, self.world_size // (train.tensor_parallel * train.pipeline_parallel))
        group = self.launch.nproc if isinstance(train.shard_group, str) else train.shard_group
        return Parallelism(
            data=max(1, replicas // train.context_parallel),
            shard=min(replicas, group or replicas),
            tensor=train.tensor_parallel,
            pipeline=train.pipeline_parallel,
            context=train.context_parallel,
            expert=train.expert_parallel,
        )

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
        return origin != "guessed" and not (
            origin == "default" and self.is_described and not self.spec.is_in_our_format and not keys.KEYS[key].opt_in
        )

    def with_values(self, changes: Mapping[str, Any]) -> Job:
        """A variant for bounding an estimate: origins stay, and nothing is settled again."""
        changed = {key: Setting(value, self.origin(key), Source("default")) for key, value in changes.items()}
        return Job.of({**self.settings, **changed}, self.spec, self.uses_cuda)

    def on_gpu(self) -> Job:
        return replace(self, uses_cuda=True)
