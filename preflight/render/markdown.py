"""The report as Markdown, to paste into a bug report."""

import re
from collections.abc import Iterable, Sequence

from preflight import __version__
from preflight.inputs.secrets import redacted
from preflight.records.report import NOT_SELECTED, Report, Verdict
from preflight.records.result import Fix
from preflight.render import words
from preflight.render.inventory import inventory


def escape(text: str) -> str:
    """Users' text stays text: no emphasis, link, tag, mention or table cell comes of it."""
    text = redacted(text)  # once it is escaped, a secret is no longer recognised
    text = re.sub(r"[\\`*\[\]<>|&~$#@!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", text)
    return " ".join(text.split())


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table whose cells are escaped."""
    lines = [header, ["---"] * len(header), *([escape(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code_block(text: str) -> str:
    """Fence text with more backticks than it holds in a row."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def fix_blocks(fixes: Iterable[Fix]) -> list[str]:
    """Return a paragraph for each fix, and a code block for what there is to paste."""
    blocks = []
    for number, fix in enumerate(fixes):
        blocks.append(f"**{'Or' if number else 'Fix'}:** {escape(fix.text)}")
        blocks += [code_block(fix.paste)] if fix.paste else []
    return blocks


def markdown(report: Report, verbose: bool = False, quiet: bool = False) -> str:
    """Return the whole report, with the machine and the job's values unless `quiet`."""
    selected = [verdict for verdict in report.checks if verdict.left_out != NOT_SELECTED]
    rows = [(_status(one), one.id, one.summary) for one in selected if one.problems or not quiet]
    job = words.job_line(report.job, report.machine, report.measurement)
    blocks = [
        f"## preflight {__version__}: {report.status.upper()}",
        f"Job: {escape(job)}. Checks: {escape(words.conclusion(report))}.",
    ]
    if rows:
        blocks.append(table(("Status", "Check", "Finding"), rows))
    for verdict in selected:
        if verdict in report.findings or (verbose and verdict.details):
            blocks += _section(verdict, verbose)
    questions, fixes = words.open_questions(report)
    if questions:
        blocks += ["### Could not tell", "\n".join(f"- {escape(f'{id}: {summary}')}" for id, summary in questions)]
        blocks += fix_blocks(fixes)
    if not quiet:
        blocks += ["### Machine", table(("Part", "Found"), inventory(report.machine))]
        settings = [row for row in words.settings(report.job) if verbose or report.job.origin(row[0]) != "default"]
        blocks += ["### Job", table(("Key", "Value", "Source"), settings)] if settings else []
    return "\n\n".join(blocks) + "\n"


def _status(verdict: Verdict) -> str:
    if words.is_need(verdict):
        return "NEED"
    return "WARN (undecided)" if verdict.is_undecided else verdict.status.upper()


def _section(verdict: Verdict, verbose: bool) -> list[str]:
    blocks = [f"### {verdict.status.upper()} {escape(verdict.id)}"]
    for finding in verdict.findings if verbose else verdict.problems:
        terms = [term.arithmetic for term in finding.gauge.terms] if finding.gauge else []
        blocks.append(f"**{escape(finding.summary)}**")
        blocks += ["\n".join(f"- {escape(line)}" for line in lines) for lines in [(*terms, *finding.details)] if lines]
        blocks += fix_blocks(finding.fixes)
    return blocks
