"""What a check says."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from preflight.records.estimate import Term
from preflight.records.record import record

Status = Literal["skip", "pass", "warn", "fail"]
Point = Literal["start", "gpu step"]
SEVERITY: dict[Status, int] = {"skip": 0, "pass": 1, "warn": 2, "fail": 3}


def worst(statuses: Iterable[Status]) -> Status:
    """Return the gravest status."""
    return max(statuses, key=SEVERITY.__getitem__, default="skip")


@record
class Fix:
    """One way to clear a finding."""

    text: str
    set: Mapping[str, Any] | None = None  # job keys to change; the engine tries them before they are offered
    paste: str = ""  # lines to copy as they are; filled from `set`, in the user's own key names, when empty

    @property
    def full_text(self) -> str:
        return f"{self.text}:\n{self.paste}" if self.paste else self.text


class Gauge(NamedTuple):
    """What fills a memory, for the bar and the arithmetic under a finding."""

    terms: tuple[Term, ...]
    room: int | None


Fixes = Fix | str | Iterable[Fix | str] | None


@record
class Result:
    """One finding of a check."""

    status: Status
    summary: str  # one line, with the need and the limit
    details: tuple[str, ...] = ()
    fixes: tuple[Fix, ...] = ()
    subject: str | None = None  # lets `--ignore cuda.extensions:apex` silence this finding alone
    gauge: Gauge | None = None
    is_undecided: bool = False  # a warning that found no risk, and only lacks a fact
    rests_on: tuple[str, ...] = ()  # a failure is lowered to a warning if one of these is a guess
    rule: str | None = None  # the logic of another program that this copies, by its name in `evidence.RULES`
    point: Point | None = None  # a measurement that got past this point of the run clears the finding

    @classmethod
    def ok(cls, summary: str, *, details: Iterable[str] = (), subject: str | None = None) -> Result:
        return cls("pass", summary, _lines(details), subject=subject)

    @classmethod
    def skip(cls, summary: str, *, details: Iterable[str] = (), subject: str | None = None) -> Result:
        return cls("skip", summary, _lines(details), subject=subject)

    @classmethod
    def warn(
        cls, summary: str, fix: Fixes = None, *, details: Iterable[str] = (), subject: str | None = None
    ) -> Result:
        return cls("warn", summary, _lines(details), _fixes(fix), subject)

    @classmethod
    def undecided(
        cls, summary: str, fix: Fixes = None, *, details: Iterable[str] = (), subject: str | None = None
    ) -> Result:
        """Say that a fact is missing. `fix` is the command or the key that would supply it."""
        return cls("warn", summary, _lines(details), _fixes(fix), subject, is_undecided=True)

    @classmethod
    def fail(
        cls,
        summary: str,
        fix: Fixes = None,
        *,
        details: Iterable[str] = (),
        subject: str | None = None,
        rests_on: Iterable[str] = (),
        rule: str | None = None,
    ) -> Result:
        """Say that the job will die.

        `rests_on` names the job keys that this follows from, and `machine.python` if it follows from what is
        installed. If one of them is a guess, the failure is reported as a warning. So is one whose `rule` is
        not known to hold for this job.
        """
        return cls("fail", summary, _lines(details), _fixes(fix), subject, rests_on=_lines(rests_on), rule=rule)


def _lines(details: Iterable[str]) -> tuple[str, ...]:
    return (details,) if isinstance(details, str) else tuple(str(line) for line in details)


def _fixes(fix: Fixes) -> tuple[Fix, ...]:
    several = [fix] if isinstance(fix, Fix | str) else fix or ()
    return tuple(one if isinstance(one, Fix) else Fix(str(one)) for one in several)
