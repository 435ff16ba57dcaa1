"""A node's answer as plain values, to cross the store."""

from typing import Any

from preflight.machine.file import machine_data, machine_from
from preflight.machine.sharing import without_secrets
from preflight.records.errors import InputError
from preflight.records.fleet import Node
from preflight.records.live import LocalRanks
from preflight.records.report import Verdict
from preflight.records.result import SEVERITY, Fix, Result


def node_data(node: Node) -> dict[str, Any]:
    """Return a node's answer as JSON values."""
    return {
        "host": node.host,
        "state": node.state,
        "problem": node.problem,
        "job": node.job,
        "machine": node.machine and machine_data(without_secrets(node.machine)),
        "verdicts": {
            verdict.id: [_finding_data(finding) for finding in verdict.problems or verdict.findings[:1]]
            for verdict in node.verdicts
        },
        "team": node.local_ranks,
    }


def _finding_data(finding: Result) -> list[Any]:
    terms = [term.arithmetic for term in finding.gauge.terms] if finding.gauge else []
    details = [*terms, *finding.details] if finding.status in ("warn", "fail") else []
    fixes = [[fix.text, fix.set and dict(fix.set), fix.paste] for fix in finding.fixes]
    return [finding.status, finding.summary, details, fixes, finding.subject]


def node_from(number: int, data: Any, host: str | None) -> Node:
    """Read a node's answer back. `host` is the name that it gave on arriving."""
    try:
        verdicts = tuple(Verdict(id, tuple(map(_finding_from, found))) for id, found in data["verdicts"].items())
        machine = data["machine"] and machine_from(data["machine"], "its machine")
        local_ranks = data["team"] and LocalRanks(*data["team"])
        return Node(number, data["host"], data["state"], data["problem"], data["job"], machine, verdicts, local_ranks)
    except (InputError, LookupError, TypeError, ValueError, AttributeError) as error:
        return Node(number, host, "bad-input", f"its answer is not from this release of preflight: {error}")


def _finding_from(data: list[Any]) -> Result:
    status, summary, details, fixes, subject = data
    if status not in SEVERITY:
        raise ValueError(f"{status!r} is no status")
    return Result(status, summary, tuple(details), tuple(Fix(*fix) for fix in fixes), subject)
