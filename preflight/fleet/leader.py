"""What node 0 does besides: gather the answers, call the all-reduces, and send everybody home."""

from collections.abc import Sequence
from typing import Any

from preflight.fleet.crossing import Crossing, cross
from preflight.fleet.member import Member
from preflight.fleet.merge import merge
from preflight.fleet.messages import node_from
from preflight.judge import Selection
from preflight.records.fleet import ALLREDUCE, FleetReport, Node
from preflight.records.live import Outcome
from preflight.records.units import plural


class Leader(Member):
    _round = 0
    _nodes: Sequence[Node] = ()

    def survey(self, selection: Selection, strict: bool) -> FleetReport:
        self.answer()
        nodes = self._nodes = self._gather()
        crossing: Crossing | None = None
        if self.request.live and not selection.reason_to_skip(ALLREDUCE, whole=True):
            crossing = cross(nodes, lambda groups: self._call(nodes, groups))
        return merge(nodes, crossing, selection, strict)

    def dismiss(self, code: int) -> int:
        seat = self.exchange.seat
        lost = sum(node.state in ("absent", "silent") for node in self._nodes)
        order = {"exit": code, "processes": seat.processes * (seat.nodes - lost) // seat.nodes}
        self._order(order)
        return self.leave(order)

    def _order(self, order: dict[str, Any]) -> None:
        self.exchange.put(f"order/{self._round}/0", order)
        self._round += 1

    def _gather(self) -> list[Node]:
        seat, exchange = self.exchange.seat, self.exchange
        nodes: dict[int, Node] = {}
        for number, data in exchange.collect("answer", range(seat.nodes)):
            nodes[number] = node_from(number, data, exchange.get(f"arrived/{number}"))
            self.say(f"{len(nodes):,} of {plural(seat.nodes, 'node')} answered")
        for number in range(seat.nodes):
            if number not in nodes and (host := exchange.get(f"arrived/{number}")):
                nodes[number] = self._silent(number, host)
        absent = [number for number in range(seat.nodes) if number not in nodes]
        present = {node.host for node in nodes.values()}
        unseen = [host for host in seat.slurm_hosts if host not in present]
        for place, number in enumerate(absent):
            host = unseen[place] if len(unseen) == len(absent) else None
            nodes[number] = Node(number, host, "absent", f"did not arrive in {exchange.seconds:g} s")
        return [nodes[number] for number in range(seat.nodes)]

    def _silent(self, number: int, host: str | None) -> Node:
        return Node(number, host, "silent", f"arrived, then was silent for {self.exchange.seconds:g} s")

    def _call(self, nodes: list[Node], groups: Sequence[Sequence[int]]) -> dict[int, Outcome]:
        """One all-reduce in each group, all at once. A node that dies meanwhile is marked in `nodes`."""
        teams = {number: team for group in groups for number in group if (team := nodes[number].team)}
        self.say(f"live: all-reduce across {plural(len(teams), 'node')}" + (", in pairs" if self._round else ""))
        members = [[(number, teams[number].ranks) for number in group] for group in groups]
        round, order = self._round, {"backend": teams[groups[0][0]].backend, "groups": members}
        self._order(order)
        self.reduce(round, order)
        outcomes = {number: Outcome(*data) for number, data in self.exchange.collect(f"reduced/{round}", teams)}
        for number in teams.keys() - outcomes.keys():
            nodes[number] = self._silent(number, nodes[number].host)
        return outcomes
