"""The report in a terminal: one row per check, then the arithmetic and the fixes of each problem."""

from typing import TextIO

from preflight.records.estimate import Term
from preflight.records.report import NOT_SELECTED, Report, Verdict
from preflight.records.result import Gauge
from preflight.records.units import size_text
from preflight.render import words
from preflight.render.page import Page, Part, badge

BAR_WIDTH = 12
SMALL_SHARE = 0.01  # terms below this share of the total fold into one row
LARGEST_TERMS = 3

# After a measurement, these are what the user is waiting for. Other checks that pass are only counted.
_ABOUT_THE_RUN = ("job.", "memory.", "dist.ranks", "system.disk")


def print_table(report: Report, stream: TextIO, verbose: bool = False, quiet: bool = False) -> None:
    """Write the report. `verbose` shows everything, and `quiet` only problems."""
    with Page(stream) as page:
        if not quiet:
            _header(page, report, verbose)
            _rows(page, report, verbose)
        findings = report.findings
        others = [verdict for verdict in report.checks if verdict not in findings and verdict.left_out != NOT_SELECTED]
        if verbose:
            explained = [verdict for verdict in others if verdict.details or verdict.fixes]
        else:
            explained = [verdict for verdict in others if _is_measured(verdict) and not (quiet or verdict.problems)]
        for verdict in findings + explained:
            if verdict.status == "pass" and not verbose:
                _largest_terms(page, verdict)
            else:
                _findings(page, verdict, verbose)
        if not verbose:
            _open_questions(page, report)
        if report.status in ("warn", "fail") or not quiet:
            page.grid([[badge(report.status), words.conclusion(report)]])


def _header(page: Page, report: Report, verbose: bool) -> None:
    page.grid([[("preflight", "bold"), words.job_line(report.job, report.machine, report.measurement)]])
    page.line()
    if verbose or not report.job.is_described:
        from preflight.render.inventory import inventory

        page.grid((((label, "dim"), value) for label, value in inventory(report.machine)), indent=2)
        page.line()
    if verbose:
        title, values = "the job, and where each value came from", words.settings(report.job)
    else:
        title, values = "guessed", words.guesses(report)
    if values:
        page.line("  ", (title, "dim"))
        page.grid(((key, value, (source, "dim")) for key, value, source in values), indent=2)
        page.line()


def _rows(page: Page, report: Report, verbose: bool) -> None:
    selected = [verdict for verdict in report.checks if verdict.left_out != NOT_SELECTED]
    shown = selected if verbose else list(filter(None, map(_worth_a_row, selected)))
    if not shown and report.status == "skip":
        shown = selected
    if report.measurement and not verbose:
        shown = [one for one in shown if one.status != "pass" or one.id.startswith(_ABOUT_THE_RUN)] or shown
    if shown:
        page.grid(((_label(one), (one.id, "bold" if one.problems else ""), one.summary) for one in shown), indent=2)
        page.line()


def _label(verdict: Verdict) -> Part:
    return ("NEED", "blue") if words.is_need(verdict) else badge(verdict.status)


def _worth_a_row(verdict: Verdict) -> Verdict | None:
    """Leave out what has a block of its own, and a skip, unless it has a figure or the user silenced it."""
    decided = tuple(finding for finding in verdict.findings if not finding.is_undecided)
    if not decided:
        return None
    if decided[0].status == "skip" and decided[0].gauge is None and not verdict.left_out:
        return None
    return verdict._replace(findings=decided)


def _open_questions(page: Page, report: Report) -> None:
    questions, fixes = words.open_questions(report)
    if not questions:
        return
    page.line(("could not tell", "bold"))
    page.grid(questions, indent=2)
    for fix in fixes:
        page.fixes([fix])
    page.line()


def _is_measured(verdict: Verdict) -> bool:
    """A measured need is broken down: always the GPU's, and the others where there is a capacity to compare with."""
    gauge = verdict.findings[0].gauge
    if gauge is None or (gauge.room is None and verdict.id != "memory.gpu"):
        return False
    return any(term.measured for term in gauge.terms)


def _largest_terms(page: Page, verdict: Verdict) -> None:
    """Say in one line what fills a memory that holds the job."""
    gauge = verdict.findings[0].gauge
    terms = sorted((term for term in gauge.terms if term.measured), key=lambda term: -term.expected) if gauge else []
    largest = ", ".join(f"{term.name} {size_text(term.expected)}" for term in terms[:LARGEST_TERMS])
    page.paragraph(f"most of {verdict.id} (measured): {largest}", indent=2)
    page.line()


def _findings(page: Page, verdict: Verdict, verbose: bool) -> None:
    found = [finding for finding in verdict.problems if not finding.is_undecided]
    for finding in verdict.findings if verbose else found or verdict.findings[:1]:
        label = _label(verdict._replace(findings=(finding,)))
        page.grid([[label, (verdict.id, "bold"), finding.summary]])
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
    small = [term for term in terms if term.expected < total * SMALL_SHARE and not _is_answer(term)]
    if verbose or len(small) == 1:
        small = []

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


def _is_answer(term: Term) -> bool:
    """What a run found of the models is what the user asked for, however small."""
    return term.measured and term.kind in ("weights", "gradients", "optimizer")


def _bar(share: float, unicode: bool) -> str:
    if not unicode:
        return "#" * round(share * BAR_WIDTH) or "."
    whole, eighths = divmod(max(1, round(share * BAR_WIDTH * 8)), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()
