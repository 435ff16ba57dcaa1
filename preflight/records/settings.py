"""A job key's value with its origin, and what a reader has to say about a job."""

from typing import Any, Literal, NamedTuple

from preflight.records.estimate import MODEL_KINDS, Kind
from preflight.records.source import Source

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
    is_of_loading: bool = True  # False where it changes only how the model trains once it is loaded
