"""What node 0 does besides: gather the answers, call the all-reduces, and send everybody home."""

from collections.abc import Collection, Sequence
from typing import Any

from preflight.fleet.allreduce import AllreduceFindings, reduce_across
from preflight.fleet.hostlist import compress
from preflight.fleet.member import Member
from preflight.fleet.merge import merge
from preflight.fleet.messages import node_from
from preflight.records.fleet import ALLREDUCE, FleetReport, Node
from preflight.records.live import Outcome
from preflight.records.units import plural

NAMED_WHILE_WAITING = 4


class Leader(Member):
    """The first process of node 0."""

    _round = 0
    _nodes: Sequence[Node] = ()

    def survey(self, strict: bool) -> FleetReport:
        """Check this node, gather the others' answers, run the all-reduces, and return the report."""
        self.answer()
        nodes = self._nodes = self._gather()
        allreduce: AllreduceFindings | None = None
        if self.request.live and len(nodes) > 1 and not self.selection.reason_to_skip(ALLREDUCE, whole=True):
            allreduce = reduce_across(nodes, lambda groups: self._reduce_in(nodes, groups))
        self._ask(nodes, [node.number for node in nodes if not node.is_lost], {})  # one may have died since it answered
        return merge(nodes, allreduce, self.selection, strict)

    def dismiss(self, code: int) -> int:
        """Tell every process the exit code, and return it once they have it."""
        rank = self.exchange.rank
        lost = sum(node.is_lost for node in self._nodes)
        order = {"exit": code, "processes": rank.processes * (rank.nodes - lost) // rank.nodes}
        self._order(order)
        return self.leave(order)

    def _order(self, order: dict[str, Any]) -> None:
        self.exchange.put(f"order/{self._round}/0", order)
        self._round += 1

    def _gather(self) -> list[Node]:
        rank, exchange = self.exchange.rank, self.exchange
        nodes: dict[int, Node] = {}
        for number, data in exchange.collect("answer", range(rank.nodes), self._say_waiting):
            nodes[number] = node_from(number, data, exchange.get(f"arrived/{number}"))
        for number in range(rank.nodes):
            if number not in nodes and (host := exchange.get(f"arrived/{number}")):
                nodes[number] = self._silent(number, host)
        absent = [number for number in range(rank.nodes) if number not in nodes]
        present = {node.host for node in nodes.values()}
        unseen = [host for host in rank.slurm_hosts if host not in present]
        for place, number in enumerate(absent):
            host = unseen[place] if len(unseen) == len(absent) else None
            nodes[number] = Node(number, host, "absent", f"did not arrive in {exchange.seconds:g} s")
        return [nodes[number] for number in range(rank.nodes)]

    def _silent(self, number: int, host: str | None) -> Node:
        return Node(number, host, "silent", f"arrived, then was silent for {self.exchange.seconds:g} s")

    def _say_waiting(self, numbers: Collection[int]) -> None:
        rank = self.exchange.rank
        who = f"{len(numbers):,} of {plural(rank.nodes, 'node')}"
        if rank.slurm_hosts and len(numbers) <= NAMED_WHILE_WAITING:
            who = compress(rank.slurm_hosts[number] for number in numbers)
        self.say(f"waiting for {who}; --timeout is {self.exchange.seconds:g} s")

    def _reduce_in(self, nodes: list[Node], groups: Sequence[Sequence[int]]) -> dict[int, Outcome]:
        """One all-reduce in each group, all at once."""
        shares = {
            number: local_ranks for group in groups for number in group if (local_ranks := nodes[number].local_ranks)
        }
        self.say(f"live: all-reduce across {plural(len(shares), 'node')}" + (", in pairs" if self._round else ""))
        members = [[(number, shares[number].ranks) for number in group] for group in groups]
        answers = self._ask(nodes, shares, {"backend": shares[groups[0][0]].backend, "groups": members})
        return {number: Outcome(*data) for number, data in answers.items()}

    def _ask(self, nodes: list[Node], numbers: Collection[int], order: dict[str, Any]) -> dict[int, Any]:
        """What these nodes answer to an order. One that has died is marked in `nodes`."""
        round = self._round
        self._order(order)
        self.obey(round, order)
        answers = dict(self.exchange.collect(f"done/{round}", numbers, self._say_waiting))
        for number in set(numbers) - answers.keys():
            nodes[number] = self._silent(number, nodes[number].host)
        return answers
