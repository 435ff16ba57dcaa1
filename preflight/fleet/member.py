"""What every node does: check itself, join the all-reduces that node 0 calls, and leave with its exit code."""

import os
import socket
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import psutil

from preflight import engine
from preflight.fleet.messages import node_data
from preflight.fleet.seat import Seat
from preflight.inputs.deadline import Stalled, within
from preflight.live import smoke
from preflight.live.exchange import Disconnected, Exchange
from preflight.live.trials import Bench
from preflight.records.errors import InputError
from preflight.records.fleet import Node
from preflight.records.live import Team
from preflight.records.machine import Machine
from preflight.records.request import Request
from preflight.render.words import job_line


class Member:
    def __init__(self, exchange: Exchange, request: Request, say: engine.Say) -> None:
        self.exchange, self.request, self.say = exchange, request, say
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
        if self.request.machine and self.request.live:
            raise InputError("--live looks at this machine and --machine at another; pass only one")
        facts = within(seconds, lambda: engine.gather(replace(self.request, live=False), self.say))
        if not self.request.machine:
            facts = facts._replace(machine=_without_our_ports(facts.machine, self._seat))
        if self.request.live:  # its tests have limits of their own, and only the main thread can clean up after them
            ctx = engine.context_of(facts)
            outcomes = smoke.run_tests(ctx, self.say, engine.selection_of(self.request, ctx))
            facts = facts._replace(live=outcomes)
            if smoke.can_reduce(outcomes):
                self._bench, team = smoke.bench_for(ctx, seconds), smoke.team_for(ctx, outcomes)
        report = within(seconds, lambda: engine.report_on(facts))
        host = self._host(facts.machine.hostname or host)
        return Node(self._seat.node, host, "checked", "", job_line(report.job), facts.machine, report.checks, team)

    def reduce(self, round: int, order: dict[str, Any]) -> None:
        """`order` holds the backend, and each group as pairs of a node and its number of ranks."""
        for number, group in enumerate(order["groups"]):
            nodes, ranks = zip(*group, strict=True)
            if self._seat.node in nodes and self._bench:
                place = nodes.index(self._seat.node)
                team, store = Team(order["backend"], ranks[place]), self.exchange.meeting_place(f"{round}/{number}")
                outcome = smoke.all_reduce(self._bench, team, sum(ranks[:place]), sum(ranks), store)
                self.exchange.put(f"reduced/{round}/{self._seat.node}", outcome)

    def follow(self) -> int:
        if self._seat.local_rank == 0:
            self.answer()
        for round in count():
            order = self.exchange.from_leader(f"order/{round}")
            if "exit" in order:
                break
            self.reduce(round, order)
        return self.leave(order)

    def leave(self, order: dict[str, Any]) -> int:
        """Node 0 goes last, as the store goes with it, and torchrun kills the siblings of a process that fails."""
        with suppress(Disconnected):
            self.exchange.add("left", 1)
            if self._seat.node == 0:
                self.exchange.wait_for_count("left", order["processes"])
        return int(order["exit"])


def _without_our_ports(machine: Machine, seat: Seat) -> Machine:
    """The ports of the fleet's own launch will be free again when the job starts."""
    ours = {seat.port}
    with suppress(psutil.Error, OSError):
        parent = psutil.Process(os.getppid())
        if any(word.endswith(("torchrun", "torch.distributed.run")) for word in parent.cmdline()):
            connections = getattr(parent, "net_connections", None) or parent.connections  # renamed in psutil 6
            ours.update(one.laddr.port for one in connections("tcp") if one.laddr)
    if machine.network.busy_ports is None:
        return machine
    busy = tuple(port for port in machine.network.busy_ports if port not in ours)
    return replace(machine, network=replace(machine.network, busy_ports=busy))
