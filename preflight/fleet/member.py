"""What every node does: check itself, join the all-reduces that node 0 calls, and leave with its exit code."""

import socket
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from preflight import engine
from preflight.fleet.exchange import Disconnected, Exchange
from preflight.fleet.messages import node_data
from preflight.fleet.own_launch import with_our_shape, without_our_marks
from preflight.inputs.deadline import Stalled, within
from preflight.judge import Selection
from preflight.live import smoke
from preflight.live.trials import Bench
from preflight.records.errors import InputError
from preflight.records.fleet import Node, is_fleet_id
from preflight.records.live import Outcome, Team
from preflight.records.request import Request
from preflight.render.words import job_line


class Member:
    def __init__(self, exchange: Exchange, request: Request, say: engine.Say) -> None:
        self.exchange, self.request, self.say = exchange, request, say
        self.selection = Selection(request.select, request.ignore)  # the job and the variables may add to it
        self._seat = exchange.seat
        self._bench: Bench | None = None

    def answer(self) -> None:
        """Whatever goes wrong here is told to node 0, so that every node ends in the same way."""
        number, host = self._seat.node, self._host(socket.gethostname())
        self.exchange.put(f"arrived/{number}", host)
        try:
            node = self._check(host)
        except Stalled as error:
            node = Node(number, host, "stalled", f"its own check gave {error}")
        except InputError as error:
            node = Node(number, host, "bad-input", str(error))
        except Exception as error:
            node = Node(number, host, "bug", f"a bug in preflight: {type(error).__name__}: {error}")
        self.exchange.put(f"answer/{number}", node_data(node))

    def _host(self, hostname: str) -> str:
        """As Slurm would name it: without its domain."""
        return self._seat.slurm_name or (hostname if hostname[:1].isdigit() else hostname.partition(".")[0])

    def _check(self, host: str) -> Node:
        seconds, team = self.exchange.seconds, None
        facts = within(seconds, self._gather_facts)
        ctx = engine.context_of(facts)
        self.selection = engine.selection_of(self.request, ctx)
        if self.request.live:  # its tests have limits of their own, and only the main thread can clean up after them
            outcomes = smoke.run_tests(ctx, self.say, self.selection)
            facts = facts._replace(live=outcomes)
            if smoke.can_reduce(outcomes):
                self._bench, team = smoke.bench_for(ctx, seconds), smoke.team_for(ctx, outcomes)
        report = within(seconds, lambda: engine.report_on(facts))
        host = self._host(facts.machine.hostname or host)
        return Node(self._seat.node, host, "checked", "", job_line(report.job), facts.machine, report.checks, team)

    def _gather_facts(self) -> engine.Facts:
        request = self.request
        if request.machine and request.live:
            raise InputError("--live looks at this machine and --machine at another; pass only one")
        select, ignore = (tuple(id for id in ids if not is_fleet_id(id)) for ids in self.selection)
        facts = engine.gather(replace(request, live=False, select=select, ignore=ignore), self.say)
        if not request.machine:
            facts = facts._replace(machine=without_our_marks(facts.machine, self._seat, self.exchange.old_file_limit))
        return facts._replace(request=request, spec=with_our_shape(facts.spec, self._seat))

    def obey(self, round: int, order: dict[str, Any]) -> None:
        """An order without groups only asks who is still there."""
        if "groups" not in order:
            self.exchange.put(f"done/{round}/{self._seat.node}", True)
            return
        for number, group in enumerate(order["groups"]):
            nodes, ranks = zip(*group, strict=True)
            if self._seat.node in nodes and self._bench:
                place = nodes.index(self._seat.node)
                team = Team(order["backend"], ranks[place])
                outcome = self._reduce(self._bench, f"group/{round}/{number}", team, sum(ranks[:place]), sum(ranks))
                self.exchange.put(f"done/{round}/{self._seat.node}", outcome)

    def _reduce(self, bench: Bench, group: str, team: Team, first_rank: int, world_size: int) -> Outcome:
        """The node that breaks first says so, or the others would wait for it until their time is up."""
        bench = bench._replace(is_called_off=lambda: self.exchange.is_raised(f"{group}/broken"))
        outcome = smoke.all_reduce(bench, team, first_rank, world_size, self.exchange.meeting_place(group))
        if outcome.is_broken:
            self.exchange.put(f"{group}/broken", True)
        return outcome

    def follow(self) -> int:
        if self._seat.local_rank == 0:
            self.answer()
        for round in count():
            order = self.exchange.from_leader(f"order/{round}")
            if "exit" in order:
                break
            if self._seat.local_rank == 0:
                self.obey(round, order)
        return self.leave(order)

    def leave(self, order: dict[str, Any]) -> int:
        """Nobody goes until all know the code: the store goes with node 0, and a launcher may end all if one fails."""
        with suppress(Disconnected):
            self.exchange.add("left", 1)
            self.exchange.wait_for_count("left", order["processes"])
        return int(order["exit"])
