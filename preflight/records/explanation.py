"""Why a launch died, as its log tells it."""

from typing import Literal, NamedTuple

from preflight.records.result import Fix

Certainty = Literal["certain", "likely", "possible"]
CERTAINTIES: tuple[Certainty, ...] = ("certain", "likely", "possible")


class Line(NamedTuple):
    """A line of the log, or the part of it that matters."""

    number: int
    text: str


class Cause(NamedTuple):
    """One reason for the launch's end, with its evidence and cures."""

    id: str
    summary: str
    certainty: Certainty
    quotes: tuple[Line, ...]
    fixes: tuple[Fix, ...]
    rank: int | None = None
    doing: str | None = None  # `loading weights`
    last_output: Line | None = None  # the job's own last words before it
    findings: tuple[str, ...] = ()  # evidence that is not a quote: restarts, counters, limits, the estimate


class Dismissed(NamedTuple):
    """A line that looks guilty, and is not."""

    quote: Line
    reason: str


class LastOutput(NamedTuple):
    """Where a log stops that tells of neither a failure nor success."""

    quote: Line
    doing: str | None
    fix: Fix


class Explanation(NamedTuple):
    """All that a log says about its launch."""

    causes: tuple[Cause, ...]  # likeliest first
    dismissed: tuple[Dismissed, ...]
    line_count: int
    host: str | None = None  # where the log says that it happened
    runtime: str | None = None  # what the log says that it ran under
    stopped_at: LastOutput | None = None
