"""A job with every key settled."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, field, replace
from math import ceil
from typing import Any, NamedTuple

from preflight.records import keys
from preflight.records.allocation import Allocation
from preflight.records.arguments import LibraryUse
from preflight.records.errors import InputError
from preflight.records.record import record
from preflight.records.script import ScriptFacts
from preflight.records.settings import Note, Origin, Setting, Unmodelled
from preflight.records.source import Source
from preflight.records.spelling import nearest

_VARIED = Source("default")

# The line that gives a key this value in the user's own words, or None where their framework cannot do it.
# The job is the one with the change applied.
Spelling = Callable[[Any, "Job"], str | None]


class Need(NamedTuple):
    """One reason why a job uses a package."""

    name: str  # as it is imported
    reason: str  # `train.py:3 imports it`
    rests_on: tuple[str, ...] = ()  # the job keys that this follows from
    is_sure: bool = True  # False where the job may get by without the installed package
    is_implied: bool = False  # a setting asks for its work, so its kernels run


class Parallelism(NamedTuple):
    """How the ranks divide the work. `data × tensor × pipeline × context` is the number of ranks."""

    data: int  # ranks that see different samples
    shard: int  # ranks over which `train.strategy` spreads one copy of the state
    tensor: int
    pipeline: int
    context: int
    expert: int


@record
class Description:
    """All that is known of a job apart from its keys. It is the same as it was read and once it is settled."""

    _: KW_ONLY
    sources: tuple[Source, ...] = ()  # its files, commands and options; empty when there is no job
    folders: tuple[str, ...] = ()  # where relative paths are tried after the working directory
    spellings: Mapping[str, Spelling] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    unmodelled: tuple[Unmodelled, ...] = ()
    script: ScriptFacts | None = None
    python_wrapper: str | None = None  # `uv run`, `conda activate`: it picks an environment that we cannot see
    unseen: str | None = None  # the first command before the launch whose effects we did not follow
    library_uses: tuple[LibraryUse, ...] = ()
    # All that its shell exports, secrets included, so never shown. A value that only the run knows holds a `$`.
    exported: Mapping[str, str] = field(default_factory=dict, repr=False)
    scheduler: str | None = None  # `slurm`, `kubernetes` or `docker`, for a file that is submitted to one
    is_submitted: bool = False  # the command runs `sbatch`, so the job gets an allocation of its own
    allocation: Allocation | None = None
    launch_count: int = 1  # in the job script, with those that look the same to us
    local_rank: int | None = None  # set when we were called inside a rank that is already running


@record
class Job(Description):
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
    given: Mapping[str, Setting]  # only those that were read, before `auto` and the defaults were settled
    uses_cuda: bool
    guesses: frozenset[str]  # the keys that no failure may rest on
    is_in_our_format: bool  # job keys are all that describe it
    needs: list[Need]  # the packages that it imports, or that its settings imply
    packages: list[str]  # the import names of those, with torch and with what its framework is built on
    framework_keys: tuple[str, ...]  # the keys that a finding about its framework rests on
    hub_ids: dict[str, str]  # each model that it names as `owner/name`, by its key
    installed_arguments: Mapping[str, str]  # of the machine, so that no fix names one that it lacks

    @property
    def is_described(self) -> bool:
        """False when only the machine is being checked."""
        return bool(self.sources)

    @property
    def inside_rank(self) -> bool:
        """Whether we were called in a rank that is already running."""
        return self.local_rank is not None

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
    def saves(self) -> int | None:
        """How many checkpoints the whole run writes, where its keys tell."""
        train = self.train
        if train.steps and train.save_every:
            return ceil(train.steps / train.save_every)
        if train.epochs and train.saves_per_epoch:
            return ceil(round(train.epochs * train.saves_per_epoch, 6))  # the product may be a hair too large
        return None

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
        if setting is None and key not in keys.KEYS:
            raise InputError(f"{key!r} is not a job key; the nearest is {nearest(key, keys.KEYS, cutoff=0)}")
        return setting

    def with_values(self, changes: Mapping[str, Any]) -> "Job":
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

    def on_gpu(self) -> "Job":
        """Return the job as it would run if it found a GPU."""
        return self if self.uses_cuda else replace(self, uses_cuda=True)
