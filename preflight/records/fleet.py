"""What the nodes of a fleet say of themselves, and the one report that is made of it."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from preflight.records.comparison import Comparison
from preflight.records.live import LocalRanks
from preflight.records.machine import Machine
from preflight.records.report import Verdict
from preflight.records.result import Result, Status, worst

NODES, DRIFT, ALLREDUCE = "fleet.nodes", "fleet.drift", "live.allreduce"

NodeState = Literal["checked", "absent", "silent", "stalled", "bad-input", "bug"]


def is_fleet_id(pattern: str) -> bool:
    """Whether `--select` or `--ignore` means the drift, which is no installed check."""
    return pattern.partition(":")[0].rstrip(".*") in ("fleet", DRIFT)


class Node(NamedTuple):
    """One node's answer, or the reason why there is none."""

    number: int
    host: str | None  # None for one that never arrived, unless Slurm lists it
    state: NodeState
    problem: str = ""  # why it has no verdicts
    job: str = ""
    machine: Machine | None = None
    verdicts: tuple[Verdict, ...] = ()
    local_ranks: LocalRanks | None = None  # with `--live`, if it is fit to join an all-reduce

    @property
    def is_lost(self) -> bool:
        """Whether it never came, or stopped answering."""
        return self.state in ("absent", "silent")


class Folded(NamedTuple):
    """One finding, and all the nodes that share it apart from its figures."""

    id: str
    finding: Result  # as the first of them words it
    wordings: Mapping[str, tuple[str, ...]]  # each exact summary, and the nodes that gave it

    @property
    def nodes(self) -> tuple[str, ...]:
        """Those that gave this finding."""
        return tuple(dict.fromkeys(name for names in self.wordings.values() for name in names))

    @property
    def is_problem(self) -> bool:
        """Whether it is a warning or a failure."""
        return self.finding.status in ("warn", "fail")


class FleetReport(NamedTuple):
    """The findings of all nodes, and what to do about them."""

    job: str
    nodes: Mapping[str, Node]  # by a name that no other has
    findings: tuple[Folded, ...]  # the worst first
    drift: Comparison
    exclude: tuple[str, ...]  # the nodes without which the rest would do better
    odd: tuple[str, ...]  # other nodes that differ from most in something that matters

    @property
    def status(self) -> Status:
        """The worst of all findings."""
        return worst(folded.finding.status for folded in self.findings)

    def hosts(self, names: Iterable[str]) -> set[str]:
        """Return the host names of these nodes, where they are known."""
        return {host for name in names if (host := self.nodes[name].host)}

    def node_statuses(self) -> dict[str, Status]:
        """Return each node's worst status."""
        statuses: dict[str, Status] = dict.fromkeys(self.nodes, "skip")
        for folded in reversed(self.findings):
            statuses.update(dict.fromkeys(folded.nodes, folded.finding.status))
        return statuses

    def exit_code(self, strict: bool) -> int:
        """Return 1 for a failure, and with `strict` for a warning too."""
        return int(self.status == "fail" or (strict and self.status == "warn"))
