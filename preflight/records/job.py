"""A job with every key settled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from preflight.records import keys
from preflight.records.errors import InputError
from preflight.records.needs import Need, framework_keys, hub_ids, needs_of, packages_used
from preflight.records.record import record
from preflight.records.source import Source
from preflight.records.spec import JobSpec, Origin, Setting
from preflight.records.spelling import nearest

_VARIED = Source("default")


class Parallelism(NamedTuple):
    """How the ranks divide the work. `data × tensor × pipeline × context` is the number of ranks."""

    data: int  # ranks that see different samples
    shard: int  # ranks over which `train.strategy` spreads one copy of the state
    tensor: int
    pipeline: int
    context: int
    expert: int


@record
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
    settings: Mapping[str, Setting]  # every key that has a value, defaults included
    spec: JobSpec
    uses_cuda: bool
    guesses: frozenset[str]  # the keys that no failure may rest on

    @classmethod
    def of(cls, settings: Mapping[str, Setting], spec: JobSpec, uses_cuda: bool, guesses: frozenset[str]) -> Job:
        """Sort settings into their sections."""
        values: dict[str, dict[str, Any]] = {section: {} for section in keys.SECTIONS}
        for key, setting in settings.items():
            section, dot, name = key.partition(".")
            if dot:
                values[section][name] = setting.value
        sections = {section: holder(**values[section]) for section, holder in keys.SECTIONS.items()}
        return cls(**sections, settings=settings, spec=spec, uses_cuda=uses_cuda, guesses=guesses)

    @property
    def is_described(self) -> bool:
        """False when only the machine is being checked."""
        return bool(self.spec.sources)

    @property
    def inside_rank(self) -> bool:
        """Whether we were called in a rank that is already running."""
        return self.spec.local_rank is not None

    @property
    def world_size(self) -> int:
        """The ranks of all nodes."""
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
        """Whether several ranks talk through NCCL."""
        return self.uses_cuda and self.launch.backend == "nccl" and self.world_size > 1

    @property
    def framework_keys(self) -> tuple[str, ...]:
        """The keys that a finding about its framework rests on."""
        return framework_keys(self.spec, self.train.framework)

    @cached_property
    def needs(self) -> list[Need]:
        """The packages that it imports, or that its settings imply, each with the reason."""
        return needs_of(self.spec, self.value)

    @property
    def packages(self) -> list[str]:
        """The import names of its needs, with torch and with what its framework is built on."""
        return packages_used(self.spec, self.value)

    @property
    def hub_ids(self) -> dict[str, str]:
        """Each model that it names as `owner/name`, by its key."""
        return hub_ids(self.value)

    @property
    def describing_keys(self) -> frozenset[str]:
        """Those of its keys that tell what the model or the dataset is."""
        return frozenset(name for name, key in keys.KEYS.items() if key.describes and self.value(name) is not None)

    @property
    def telling_defaults(self) -> list[str]:
        """The keys that were left at our default, although they move an estimate the most."""
        return [name for name, key in keys.KEYS.items() if key.tells_default and self.origin(name) == "default"]

    def value(self, key: str) -> Any:
        """Return a key's value, or None if it has none."""
        setting = self._setting(key)
        return setting.value if setting else None

    def origin(self, key: str) -> Origin:
        """Return how a key's value is known."""
        setting = self._setting(key)
        return setting.origin if setting else "default"

    def is_certain(self, key: str) -> bool:
        """Say whether a failure may rest on this key's value."""
        self._setting(key)
        return key not in self.guesses

    def _setting(self, key: str) -> Setting | None:
        setting = self.settings.get(key)
        if setting is None and key not in keys.KEYS and not key.startswith("measured."):
            raise InputError(f"{key!r} is not a job key; the nearest is {nearest(key, keys.KEYS, cutoff=0)}")
        return setting

    def with_values(self, changes: Mapping[str, Any]) -> Job:
        """Return a variant for bounding an estimate: origins stay, and nothing is settled again."""
        settings = dict(self.settings)
        sections: dict[str, Any] = {}
        for key, value in changes.items():
            settings[key] = Setting(value, self.origin(key), _VARIED)
            section, _, name = key.partition(".")
            sections.setdefault(section, {})[name] = value
        changed = {name: replace(getattr(self, name), **values) for name, values in sections.items()}
        uses_cuda = changes["launch.device"] == "cuda" if "launch.device" in changes else self.uses_cuda
        return replace(self, settings=settings, uses_cuda=uses_cuda, **changed)

    def on_gpu(self) -> Job:
        """Return the job as it would run if it found a GPU."""
        return replace(self, uses_cuda=True)
