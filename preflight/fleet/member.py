"""What every node does: check itself, join the all-reduces that node 0 calls, and leave with its exit code."""

import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from preflight import engine
from preflight.fleet.exchange import Disconnected, Exchange
from preflight.fleet.messages import node_data
from preflight.fleet.own_launch import with_fleet_shape, without_own_traces
from preflight.inputs.deadline import Stalled, within
from preflight.judge import Selection
from preflight.live import smoke
from preflight.live.trials import TrialRunner
from preflight.records.errors import InputError
from preflight.records.fleet import Node, is_fleet_id
from preflight.records.job import Job
from preflight.records.live import LocalRanks, Outcome
from preflight.records.request import Request


class Member:
    """One process of the fleet."""

    def __init__(self, exchange: Exchange, request: Request, say: engine.Say, describe: Callable[[Job], str]) -> None:
        """`say` is told the progress, and `describe` words the job for the report's heading."""
        self._describe = describe
        self.exchange, self.request, self.say = exchange, request, say
        self.selection = Selection(request.select, request.ignore)  # the job and the variables may add to it
        self._rank = exchange.rank
        self._runner: TrialRunner | None = None

    def answer(self) -> None:
        """Check this node and send the result. An error is sent too, so that every node ends in the same way."""
        number, host = self._rank.node, self._host(socket.gethostname())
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
        return self._rank.slurm_name or (hostname if hostname[:1].isdigit() else hostname.partition(".")[0])

    def _check(self, host: str) -> Node:
        seconds, local_ranks = self.exchange.seconds, None
        facts = within(seconds, self._gather_facts)
        ctx = engine.context_of(facts)
        self.selection = engine.selection_of(self.request, ctx)
        if self.request.live:  # its tests have limits of their own, and only the main thread can clean up after them
            outcomes = smoke.run_tests(ctx, self.say, self.selection.reason_to_skip)
            facts = facts._replace(live=outcomes)
            if smoke.can_reduce(outcomes):
                self._runner, local_ranks = smoke.runner_for(ctx, seconds), smoke.local_ranks_for(ctx, outcomes)
        report = within(seconds, lambda: engine.report_on(facts))
        host = self._host(facts.machine.hostname or host)
        job = self._describe(report.job)
        return Node(self._rank.node, host, "checked", "", job, facts.machine, report.checks, local_ranks)

    def _gather_facts(self) -> engine.Facts:
        request = self.request
        if request.machine and request.live:
            raise InputError("--live looks at this machine and --machine at another; pass only one")
        select, ignore = (tuple(id for id in ids if not is_fleet_id(id)) for ids in self.selection)
        facts = engine.gather(replace(request, live=False, select=select, ignore=ignore), self.say)
        if not request.machine:
            facts = facts._replace(machine=without_own_traces(facts.machine, self._rank, self.exchange.old_file_limit))
        return facts._replace(request=request, spec=with_fleet_shape(facts.spec, self._rank))

    def obey(self, round: int, order: dict[str, Any]) -> None:
        """Carry out an order of node 0. One without groups only asks who is still there."""
        if "groups" not in order:
            self.exchange.put(f"done/{round}/{self._rank.node}", True)
            return
        for number, group in enumerate(order["groups"]):
            nodes, ranks = zip(*group, strict=True)
            if self._rank.node in nodes and self._runner:
                place = nodes.index(self._rank.node)
                local_ranks = LocalRanks(order["backend"], ranks[place])
                outcome = self._reduce(
                    self._runner, f"group/{round}/{number}", local_ranks, sum(ranks[:place]), sum(ranks)
                )
                self.exchange.put(f"done/{round}/{self._rank.node}", outcome)

    def _reduce(
        self, runner: TrialRunner, group: str, local_ranks: LocalRanks, first_rank: int, world_size: int
    ) -> Outcome:
        """The node that breaks first says so, or the others would wait for it until their time is up."""
        runner = runner._replace(is_cancelled=lambda: self.exchange.is_raised(f"{group}/broken"))
        outcome = smoke.all_reduce(runner, local_ranks, first_rank, world_size, self.exchange.meeting_place(group))
        if outcome.is_broken:
            self.exchange.put(f"{group}/broken", True)
        return outcome

    def follow(self) -> int:
        """Answer, obey until the order to exit comes, and return its code."""
        if self._rank.local_rank == 0:
            self.answer()
        for round in count():
            order = self.exchange.from_leader(f"order/{round}")
            if "exit" in order:
                break
            if self._rank.local_rank == 0:
                self.obey(round, order)
        return self.leave(order)

    def leave(self, order: dict[str, Any]) -> int:
        """Wait until all know the exit code: the store goes with node 0, and a launcher may end all if one fails."""
        with suppress(Disconnected):
            self.exchange.add("left", 1)
            self.exchange.wait_for_count("left", order["processes"])
        return int(order["exit"])
