"""The report in a terminal: one row per check, then the arithmetic and the fixes of each problem."""

from typing import TextIO

from preflight.records.report import Report, Verdict
from preflight.records.result import SEVERITY, Gauge
from preflight.records.units import size_text
from preflight.render import words
from preflight.render.page import Page, Part, badge

BAR_WIDTH = 12
SMALL_SHARE = 0.01  # terms below this share of the total fold into one row


def print_table(report: Report, stream: TextIO, verbose: bool = False, quiet: bool = False) -> None:
    problems = sorted((one for one in report.checks if one.problems), key=lambda one: -SEVERITY[one.status])
    with Page(stream) as page:
        if not quiet:
            _overview(page, report, verbose)
        explained = [one for one in report.checks if not one.problems and one.details]
        explained = [one for one in explained if verbose or (_is_measured(one) and not quiet)]
        for verdict in problems + explained:
            _findings(page, verdict, verbose)
        if problems or not quiet:
            page.grid([[badge(report.status), words.tally(report)]])


def _overview(page: Page, report: Report, verbose: bool) -> None:
    page.grid([[("preflight", "bold"), words.job_line(report.job)]])
    page.line()
    if verbose or not report.job.is_described:
        from preflight.render.inventory import inventory

        page.grid((((label, "dim"), value) for label, value in inventory(report.machine)), indent=2)
        page.line()
    if read := words.settings(report.job) if verbose else words.guesses(report.job):
        page.line("  ", ("the job, and where each value came from" if verbose else "read by convention", "dim"))
        page.grid(((key, value, (source, "dim")) for key, value, source in read), indent=2)
        page.line()
    shown = [one for one in report.checks if verbose or one.status != "skip" or _has_figure(one)] or report.checks
    page.grid(((badge(one.status), (one.id, "bold" if one.problems else ""), one.summary) for one in shown), indent=2)
    if skipped := [one.id for one in report.checks if one not in shown]:
        page.grid([[badge("skip"), (", ".join(skipped) + " (-v says why)", "dim")]], indent=2)
    page.line()


def _has_figure(verdict: Verdict) -> bool:
    """A need that could not be compared with anything, or a check that the user silenced, is still worth its row."""
    return verdict.findings[0].gauge is not None or verdict.summary.endswith("ignored")


def _is_measured(verdict: Verdict) -> bool:
    gauge = verdict.findings[0].gauge
    return gauge is not None and any(term.measured for term in gauge.terms)


def _findings(page: Page, verdict: Verdict, verbose: bool) -> None:
    for finding in verdict.findings if verbose else verdict.problems or verdict.findings[:1]:
        page.grid([[badge(finding.status), (verdict.id, "bold"), finding.summary]])
        if finding.gauge:
            _gauge(page, finding.gauge, verbose)
        for line in finding.details:
            page.paragraph(line, indent=2)
        page.fixes(finding.fixes)
        page.line()


def _gauge(page: Page, gauge: Gauge, verbose: bool) -> None:
    total = sum(term.expected for term in gauge.terms)
    scale = max(total, gauge.room or 0, 1)
    terms = sorted((term for term in gauge.terms if term.expected), key=lambda term: -term.expected)
    small = [] if verbose else [term for term in terms if term.expected < total * SMALL_SHARE]
    small = small if len(small) > 1 else []

    def row(name: str, size: int, style: str, note: str = "") -> tuple[Part, ...]:
        return name, size_text(size), (_bar(size / scale, page.unicode), style), (note, "dim")

    rows = [
        row(term.name, term.expected, "blue", term.formula + (" (measured)" if term.measured else ""))
        for term in terms
        if term not in small
    ]
    if small:
        rows.append(row("the rest", sum(term.expected for term in small), "blue"))
    if len(rows) > 1:
        rows.append(row("= needed", total, "red" if gauge.room is not None and total > gauge.room else "yellow"))
    if gauge.room is not None:
        rows.append(row("available", gauge.room, "green"))
    page.grid(rows, indent=2, right=(1,))
    for term in gauge.terms:
        if not term.expected and (verbose or term.high >= total * SMALL_SHARE):
            page.paragraph(term.arithmetic, indent=2)


def _bar(share: float, unicode: bool) -> str:
    if not unicode:
        return "#" * round(share * BAR_WIDTH) or "."
    whole, eighths = divmod(max(1, round(share * BAR_WIDTH * 8)), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()
