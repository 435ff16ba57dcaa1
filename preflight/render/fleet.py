"""A fleet's report: as a table that fits the screen however many nodes there are, as JSON or as Markdown."""

import shlex
import shutil
from collections import Counter
from collections.abc import Sequence
from io import StringIO
from typing import Any, NamedTuple, TextIO

from preflight.fleet.hostlist import compress
from preflight.records.fleet import ALLREDUCE, DRIFT, FleetReport, Folded
from preflight.records.report import Verdict
from preflight.records.result import Fix, Status
from preflight.records.units import plural
from preflight.render import markdown
from preflight.render.diff import difference_data
from preflight.render.json_report import SCHEMA, json_text, verdict_data
from preflight.render.page import Page, Part, badge
from preflight.render.stream import write

LOG_SCREEN = (80, 40)  # when the output is no terminal
NAMES_WIDTH = 26  # a longer list of nodes is counted instead


class Depth(NamedTuple):
    """How much is shown. None is all."""

    problems: int | None = None
    wordings: int | None = None  # rows for each problem
    explained: int | None = None  # problems whose fixes are shown
    in_full: bool = True  # with their details and every fix


_DEPTHS = (
    Depth(16, 3, 16),
    Depth(16, 3, 16, in_full=False),
    *(Depth(16, 1, explained, in_full=False) for explained in (6, 4, 3, 2, 1)),
    *(Depth(problems, 1, 1, in_full=False) for problems in (12, 9, 7)),
    *(Depth(problems, 1, 0, in_full=False) for problems in (7, 5, 3)),
)


def print_fleet(report: FleetReport, stream: TextIO, format: str, verbose: bool = False, quiet: bool = False) -> None:
    """Print the report on several nodes in this format."""
    if format == "json":
        write(stream, json_text(_data(report)))
    elif format == "markdown":
        write(stream, _markdown(report, quiet))
    elif _problems(report) or not quiet:
        _print_table(report, stream, Depth() if verbose else _depth_that_fits(report, quiet), quiet)


def _depth_that_fits(report: FleetReport, quiet: bool) -> Depth:
    screen = shutil.get_terminal_size(LOG_SCREEN)
    for depth in _DEPTHS:
        _print_table(report, draft := StringIO(), depth, quiet)
        if sum(1 + (len(line) - 1) // screen.columns or 1 for line in draft.getvalue().splitlines()) < screen.lines:
            break
    return depth


def _problems(report: FleetReport) -> list[Folded]:
    return [folded for folded in report.findings if folded.is_problem]


def _who(report: FleetReport, names: Sequence[str], shorten: bool) -> str:
    if len(names) == len(report.nodes) > 1:
        return f"all {len(names):,} nodes"
    listed = compress(names)
    return plural(len(names), "node") if shorten and len(names) > 1 and len(listed) > NAMES_WIDTH else listed


def _rows(report: FleetReport, folded: Folded, most: int | None) -> list[str]:
    if most is not None and len(folded.wordings) > most:
        return [f"{_who(report, folded.nodes, shorten=True)}, such as: {folded.finding.summary}"]
    return [f"{_who(report, names, most is not None)}: {summary}" for summary, names in folded.wordings.items()]


def _headline(report: FleetReport) -> str:
    return f"a fleet of {plural(len(report.nodes), 'node')}" + (f"; {report.job}" if report.job else "")


def _tally(report: FleetReport) -> str:
    counts = Counter(report.node_statuses().values())
    words: dict[Status, str] = {"fail": "failed", "warn": "with warnings", "pass": "passed"}
    parts = [f"{count:,} {word}" for status, word in words.items() if (count := counts[status])]
    return f"{plural(len(report.nodes), 'node')}: {', '.join(parts)}"


def _advice(report: FleetReport, shorten: bool = False) -> list[Fix]:
    """Which nodes to leave out. `shorten` drops the longer list, of those that only differ."""
    fixes = []
    failing = {name for name, status in report.node_statuses().items() if status == "fail"}
    if report.exclude:
        text = f"exclude {plural(len(report.exclude), 'node')}"
        if nameless := [name for name in report.exclude if not report.nodes[name].host]:
            text += f"; the launcher gives no host name for {_who(report, nameless, shorten=True)}"
        if failing.difference(report.exclude):
            text += "; the rest fail alike, which no exclusion cures"
        fixes.append(Fix(text, paste=_sbatch(report, report.exclude)))
    elif len(failing) > 1:
        return [Fix("no node stands out, so excluding some would not help")]
    if report.odd and not (shorten and report.exclude):
        odd = plural(len(report.odd), "node that differs", "nodes that differ")
        text = f"bring the {odd} into line, or exclude {'them' if report.odd[1:] else 'it'}"
        text = f"also exclude the {odd}" if report.exclude else text
        fixes.append(Fix(text, paste=_sbatch(report, report.exclude + report.odd)))
    return fixes


def _sbatch(report: FleetReport, names: Sequence[str]) -> str:
    hosts = compress(report.hosts(names))
    return hosts and f"sbatch --exclude={shlex.quote(hosts)}"


def _print_table(report: FleetReport, stream: TextIO, depth: Depth, quiet: bool) -> None:
    problems = _problems(report)
    shown = problems[: depth.problems]
    rows: list[Sequence[Part]] = [
        (badge(folded.finding.status), (folded.id, "bold"), row) if number == 0 else ("", "", row)
        for folded in shown
        for number, row in enumerate(_rows(report, folded, depth.wordings))
    ]
    if len(problems) > len(shown):
        rows.append(("", "", (f"and {plural(len(problems) - len(shown), 'more problem')}", "dim")))
    with Page(stream) as page:
        if not quiet:
            page.grid([[("preflight", "bold"), _headline(report)]])
            page.line()
            rows += _good_rows(report, all_of_them=depth == Depth())
        page.grid(rows, indent=2)
        page.line()
        unexplained = [one for one in shown if one.id != DRIFT]  # a row of drift says all there is
        for folded in unexplained[: depth.explained]:
            _explain(page, folded, depth.in_full)
        hint = "; -v shows all" if not depth.in_full or len(problems) > len(shown) else ""
        page.grid([[badge(report.status), _tally(report) + hint]])
        page.fixes(_advice(report, shorten=not depth.in_full))


def _good_rows(report: FleetReport, all_of_them: bool) -> list[Sequence[Part]]:
    """An all-reduce that worked is news. Other checks that found nothing are only counted."""
    good = [folded for folded in report.findings if not folded.is_problem]
    told = [one for one in good if all_of_them or (one.id == ALLREDUCE and one.finding.status == "pass")]
    rows: list[Sequence[Part]] = [(badge(one.finding.status), one.id, *_rows(report, one, 1)) for one in told]
    passed = {one.id for one in good if one.finding.status == "pass"} - {one.id for one in _problems(report) + told}
    if passed:
        rows.append((badge("pass"), plural(len(passed), "check"), "found nothing on any node"))
    return rows


def _explain(page: Page, folded: Folded, in_full: bool) -> None:
    finding, first = folded.finding, folded.nodes[0]
    page.grid([[badge(finding.status), (folded.id, "bold"), f"{first}: {finding.summary}"]])
    for line in finding.details if in_full else ():
        page.paragraph(line, indent=2)
    page.fixes(finding.fixes if in_full else finding.fixes[:1])
    page.line()


def _markdown(report: FleetReport, quiet: bool) -> str:
    rows = [
        (folded.finding.status.upper(), folded.id, row)
        for folded in (_problems(report) if quiet else report.findings)
        for row in _rows(report, folded, 3 if folded.is_problem else 1)
    ]
    blocks = [
        f"## preflight fleet: {report.status.upper()}",
        markdown.escape(f"{_tally(report)}. Job: {report.job or 'unknown'}."),
        *markdown.fix_blocks(_advice(report)),
        *([markdown.table(("Status", "Check", "Finding"), rows)] if rows else []),
    ]
    for folded in _problems(report):
        finding = folded.finding
        lines = [f"on {compress(folded.nodes)}", *finding.details]
        blocks.append(f"### {finding.status.upper()} {markdown.escape(f'{folded.id}: {finding.summary}')}")
        blocks += ["\n".join(f"- {markdown.escape(line)}" for line in lines), *markdown.fix_blocks(finding.fixes)]
    return "\n\n".join(blocks) + "\n"


def _data(report: FleetReport) -> dict[str, Any]:
    statuses = report.node_statuses()
    return {
        "schema": SCHEMA,
        "status": report.status,
        "nodes": [
            {"name": name, "host": node.host, "state": node.state, "status": statuses[name]}
            for name, node in report.nodes.items()
        ],
        "checks": [
            verdict_data(Verdict(folded.id, (folded.finding,)))
            | {"nodes": folded.nodes, "wordings": folded.wordings if folded.is_problem else {}}
            for folded in report.findings
        ],
        "drift": [difference_data(difference) for difference in report.drift.differences],
        "exclude": report.exclude,
        "sbatch_exclude": compress(report.hosts(report.exclude)),
    }
