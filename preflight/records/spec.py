"""A job as it was read: values with their sources, before the machine has settled anything."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from preflight.records.allocation import Allocation
from preflight.records.estimate import MODEL_KINDS, Kind
from preflight.records.record import record
from preflight.records.script import ScriptFacts
from preflight.records.source import Source

if TYPE_CHECKING:
    from preflight.records.job import Job
    from preflight.records.machine import Machine
    from preflight.records.measurement import Measurement

Origin = Literal["stated", "framework", "measured", "guessed", "default"]


class Setting(NamedTuple):
    """A job key's value, and how it is known."""

    value: Any
    origin: Origin
    source: Source


class Note(NamedTuple):
    """Something that `job.config` tells the user: as a warning if it has a fix, otherwise as a detail."""

    text: str
    fix: str = ""
    key: str = ""  # the job key that could not be read; the note is dropped once another source states it
    is_undecided: bool = False  # nothing is wrong with the job: we only lack a fact, which the fix supplies


class Unmodelled(NamedTuple):
    """A part of the job that the formulas leave out, and how far it can move the estimates."""

    what: str  # `tensor parallelism over 8 GPUs`
    low_factor: float = 1.0
    high_factor: float | None = None  # None: there is no upper bound
    kinds: tuple[Kind, ...] = MODEL_KINDS  # the terms that the factors scale


# The line that gives a key this value in the user's own words, or None where their framework cannot do it.
# The job is the one with the change applied.
Spelling = Callable[[Any, "Job"], str | None]

# Settings that depend on other files or on the machine. It is pure, and runs once the number of ranks is settled.
Rule = Callable[["Job", "Machine"], Mapping[str, Setting]]


@record
class JobSpec:
    """What one source says about the job, or several of them after `job.merge`."""

    settings: Mapping[str, Setting] = field(default_factory=dict)
    sources: tuple[Source, ...] = ()  # its files, commands and options; empty when there is no job
    folders: tuple[str, ...] = ()  # where relative paths are tried after the working directory
    spellings: Mapping[str, Spelling] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    notes: tuple[Note, ...] = ()
    unmodelled: tuple[Unmodelled, ...] = ()
    script: ScriptFacts | None = None
    python: str | None = None  # the interpreter or launcher that the launch command names
    python_wrapper: str | None = None  # `uv run`, `conda activate`: it picks an environment that we cannot see
    # All that its shell exports, secrets included, so never shown. A value that only the run knows holds a `$`.
    exported: Mapping[str, str] = field(default_factory=dict, repr=False)
    scheduler: str | None = None  # `slurm`, `kubernetes` or `docker`, for a file that is submitted to one
    is_submitted: bool = False  # the command runs `sbatch`, so the job gets an allocation of its own
    allocation: Allocation | None = None
    launch_count: int = 1  # in the job script, with those that look the same to us
    other_launches: tuple[JobSpec, ...] = ()  # that the same job script starts as well
    local_rank: int | None = None  # set when we were called inside a rank that is already running
    measurement: Measurement | None = None  # attached last, once all sources are merged

    @property
    def is_in_our_format(self) -> bool:
        """Whether job keys are all that describe it. Only then does a key that is left out mean our default."""
        kinds = {source.kind for source in self.sources} | {setting.source.kind for setting in self.settings.values()}
        return bool(kinds & {"option", "job file"}) and not kinds & {"config", "command", "script"}

    def value(self, key: str) -> Any:
        setting = self.settings.get(key)
        return setting.value if setting else None
