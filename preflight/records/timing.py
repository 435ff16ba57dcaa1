"""How long a job takes."""

from dataclasses import KW_ONLY
from typing import Literal, NamedTuple

from preflight.records.record import record

Basis = Literal["formulas", "recorded", "timed"]  # a step is recorded on the virtual GPU, and timed on a real one


class Duration(NamedTuple):
    """Seconds, as a range."""

    least: float  # the work at the card's peak rate, which no run beats
    low: float
    expected: float
    high: float


@record
class Timing:
    """The time of one optimizer step and of the whole run, on the job's card."""

    _: KW_ONLY
    step: Duration
    total: Duration | None  # with evaluations and saves; None while the number of steps is unknown
    steps: int | None
    card: str
    basis: Basis
    bound: str  # `the card`, `the network`, `Python` or `the loader`
    parts: tuple[tuple[str, float], ...]  # the seconds of a step in which each of those is busy; they overlap
    doubts: tuple[str, ...] = ()  # why the range is wider than usual, such as work that could not be priced
    evaluation: float | None = None  # the seconds of each, where one was measured
    idle: float = 0  # seconds of each step in which the GPUs surely wait for the loader
    workers: int | None = None  # of each rank's loader, that keep its GPU busy; None where it was not timed
