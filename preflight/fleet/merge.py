"""Folding the nodes' answers into one report, in time and memory that grow with their number. Pure."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from preflight.fleet.allreduce import AllreduceFindings
from preflight.fleet.compare import compare
from preflight.judge import Selection
from preflight.records.comparison import Comparison, Difference
from preflight.records.fleet import ALLREDUCE, DRIFT, NODES, FleetReport, Folded, Node
from preflight.records.result import SEVERITY, Fix, Result
from preflight.records.units import plural

Entry = tuple[str, str, Result]  # a node's name, a check's id, and a finding

_ALONE = Fix("run the same check on that node alone", paste="python -m preflight")
_LEFT_OUT = Result.skip("took no part in an all-reduce across nodes")
_CURES = {
    "absent": Fix("check that it is up, imports torch and reaches node 0's port; if it is only slow, raise --timeout"),
    "silent": Fix("it died or froze: read its own output, and its kernel log", paste="sudo dmesg | tail"),
    "stalled": Fix("look for a stalled mount or a hung driver there; if it is only slow, raise --timeout"),
}


def merge(
    nodes: Sequence[Node], allreduce: AllreduceFindings | None, selection: Selection, strict: bool
) -> FleetReport:
    """Make one report of the nodes' findings, their differences and the all-reduce."""
    named = dict(zip(_names(nodes), nodes, strict=True))
    drift = compare({name: node.machine for name, node in named.items() if node.machine})
    wanted = [one for one in drift.important if not selection.reason_to_skip(DRIFT, one.key)]
    folded = [*_fold(_attendance(named)), *_fold(_findings(named, allreduce)), *_drift(drift, wanted, selection)]
    findings = tuple(sorted(folded, key=lambda one: -SEVERITY[one.finding.status]))
    odd = {name for difference in wanted for name in difference.odd}
    culprits = _culprits(named, strict) | (odd if strict else set())
    blamed = allreduce.culprits if allreduce else frozenset()
    exclude = tuple(name for name, node in named.items() if name in culprits or node.number in blamed)
    job = next((node.job for node in nodes if node.job), "")
    return FleetReport(job, named, findings, drift, exclude, tuple(sorted(odd.difference(exclude))))


def _names(nodes: Sequence[Node]) -> list[str]:
    uses = Counter(node.host for node in nodes)
    return [
        node.host if node.host and uses[node.host] == 1 else f"{node.host or 'node'}#{node.number}" for node in nodes
    ]


def _attendance(nodes: Mapping[str, Node]) -> Iterator[Entry]:
    present = Result.ok("answered")
    for name, node in nodes.items():
        yield name, NODES, present if node.machine else Result.fail(node.problem, _CURES.get(node.state, _ALONE))


def _findings(nodes: Mapping[str, Node], allreduce: AllreduceFindings | None) -> Iterator[Entry]:
    for name, node in nodes.items():
        across = allreduce.findings.get(node.number, _LEFT_OUT) if allreduce else None
        for verdict in node.verdicts:
            findings = (*verdict.problems, across) if across and verdict.id == ALLREDUCE else verdict.findings
            yield from ((name, verdict.id, finding) for finding in findings)


def _kind(id: str, finding: Result) -> tuple[str, ...]:
    """Findings are the same if only their figures differ, as free memory does on every node."""
    if finding.status in ("pass", "skip"):
        return id, finding.status
    return id, finding.status, re.sub(r"\d[\d.,]*(?: [KMGTP]?i?B\b)?", "#", finding.summary)


def _fold(entries: Iterable[Entry]) -> list[Folded]:
    examples: dict[tuple[str, ...], Result] = {}
    wordings: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for name, id, finding in entries:
        kind = _kind(id, finding)
        examples.setdefault(kind, finding)
        wordings.setdefault(kind, {}).setdefault(finding.summary, []).append(name)
    return [
        Folded(kind[0], finding, {summary: tuple(names) for summary, names in wordings[kind].items()})
        for kind, finding in examples.items()
    ]


def _drift(drift: Comparison, wanted: Sequence[Difference], selection: Selection) -> Iterator[Folded]:
    if len(drift.machines) > 1 and not wanted:
        reason = selection.reason_to_skip(DRIFT, whole=True)
        alike = "alike in all that " + ("is compared" if drift.important or drift.has_gaps else "matters")
        finding = Result.skip(reason) if reason else Result.ok(alike)
        yield Folded(DRIFT, finding, {finding.summary: drift.machines})
    for difference in wanted:
        usual = difference.groups[0]
        if difference.odd:
            ending, groups = f", not {usual.value}", difference.odd_groups
            fix = f"match the {plural(len(usual.machines), 'node')} whose {difference.label} is {usual.value}"
        else:
            ending, groups, fix = "", difference.groups, f"give every node the same {difference.label}"
        wordings = {f"{difference.label} is {group.value}{ending}": group.machines for group in groups}
        yield Folded(DRIFT, Result.warn(next(iter(wordings)), fix, subject=difference.key), wordings)


def _culprits(nodes: Mapping[str, Node], strict: bool) -> set[str]:
    """Those that gave no answer, and those with a problem that some node is free of: else no exclusion cures it."""
    stopping = ("fail", "warn") if strict else ("fail",)
    sufferers: dict[tuple[str, str | None], set[str]] = {}
    for name, id, finding in _findings(nodes, None):
        if finding.status in stopping:
            sufferers.setdefault((id, finding.subject), set()).add(name)
    lost = {name for name, node in nodes.items() if not node.machine}
    return lost.union(*(names for names in sufferers.values() if len(names) < len(nodes) - len(lost)))
