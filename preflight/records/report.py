"""The outcome of a whole run."""

from typing import NamedTuple

from preflight.records.errors import ChecksFailed
from preflight.records.estimate import Estimates
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.measurement import Measurement
from preflight.records.record import record
from preflight.records.result import SEVERITY, Fix, Result, Status, worst
from preflight.records.timing import Timing

IGNORED, NOT_SELECTED = "ignored", "not selected"


class Verdict(NamedTuple):
    """All that one check found, worst first."""

    id: str
    findings: tuple[Result, ...]
    left_out: str | None = None  # `ignored` or `not selected`: it was not run, or some of its findings were dropped

    @property
    def status(self) -> Status:
        """That of its worst finding."""
        return self.findings[0].status

    @property
    def problems(self) -> tuple[Result, ...]:
        """Its warnings and failures."""
        return tuple(finding for finding in self.findings if finding.status in ("warn", "fail"))

    @property
    def is_undecided(self) -> bool:
        """Whether it warns only because facts are missing."""
        return bool(self.problems) and all(finding.is_undecided for finding in self.problems)

    @property
    def summary(self) -> str:
        """One line: the worst finding, and how many more problems there are."""
        others = len(self.problems) - 1
        return self.findings[0].summary + (f" (and {others} more)" if others > 0 else "")

    @property
    def details(self) -> tuple[str, ...]:
        """All that its findings say beyond the summary."""
        lines: list[str] = []
        for number, finding in enumerate(self.findings):
            lines += [finding.summary] if number else []
            lines += [term.arithmetic for term in finding.gauge.terms] if finding.gauge else []
            lines += finding.details
        return tuple(lines)

    @property
    def fixes(self) -> tuple[Fix, ...]:
        """Those of all its findings, each once."""
        return tuple({fix.full_text: fix for finding in self.findings for fix in finding.fixes}.values())


@record
class Report:
    """The job, the machine, the estimates and the verdicts of one run."""

    job: Job
    machine: Machine
    estimates: Estimates
    checks: tuple[Verdict, ...]
    measurement: Measurement | None = None
    time: Timing | None = None

    @property
    def status(self) -> Status:
        """The worst verdict."""
        return worst(verdict.status for verdict in self.checks)

    @property
    def findings(self) -> list[Verdict]:
        """The checks that found a problem, worst first. One that only lacks a fact found none."""
        found = [verdict for verdict in self.checks if verdict.problems and not verdict.is_undecided]
        return sorted(found, key=lambda verdict: -SEVERITY[verdict.status])

    def exit_code(self, strict: bool = False) -> int:
        """Return what the command would exit with."""
        return int(self.status == "fail" or (strict and self.status == "warn"))

    def raise_for_failure(self) -> None:
        """Raise `ChecksFailed` if any check failed."""
        failed = [verdict for verdict in self.checks if verdict.status == "fail"]
        lines = [f"preflight failed: {', '.join(verdict.id for verdict in failed)}"]
        for verdict in failed:
            lines.append(f"{verdict.id}: {verdict.summary}")
            lines += ["  fix: " + fix.full_text.replace("\n", "\n    ") for fix in verdict.fixes]
        if failed:
            raise ChecksFailed("\n".join(lines))
