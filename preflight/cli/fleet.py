"""`preflight fleet`: one report for all nodes, under the cluster's own launcher."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace

from preflight.cli import BAD_INPUT, OUR_BUG, report_bug, say_error
from preflight.cli.options import Parser, add_check_options, parse, request_from
from preflight.fleet.leader import Leader
from preflight.fleet.member import Member
from preflight.fleet.seat import Seat, places_us, read_seat
from preflight.inputs import scalars
from preflight.judge import Selection
from preflight.live.exchange import Disconnected, Exchange
from preflight.records.errors import InputError
from preflight.records.fleet import DRIFT, FleetReport
from preflight.render.progress import Progress

DEFAULT_SECONDS, LEAST_SECONDS, MOST_SECONDS = 120, 2, 86_400

DESCRIPTION = """\
Every node checks itself, and node 0 prints one report: the findings folded
together, how the nodes differ, and which to exclude. Start it once per node or
once per rank. Every process exits with the same code.

  srun --nodes 4 --ntasks-per-node 1 python -m preflight fleet
  torchrun --nnodes 4 --node-rank 0 --master-addr gpu01 -m preflight fleet

--nproc and --nnodes describe the job to check, not this launch."""


def main(arguments: Sequence[str]) -> int:
    parser = Parser("fleet", "[OPTIONS] [-- LAUNCH COMMAND]", DESCRIPTION)
    help = f"give up on a node that is silent for this long [{DEFAULT_SECONDS}]"
    parser.add_argument("--timeout", type=_seconds, default=DEFAULT_SECONDS, metavar="SECONDS", help=help)
    add_check_options(parser)
    options = parse(parser, arguments)
    request, seat = request_from(options), read_seat(os.environ)
    for variable in list(filter(places_us, os.environ)):
        del os.environ[variable]
    selection = Selection(request.select, request.ignore)
    request = replace(request, ignore=tuple(id for id in request.ignore if id.partition(":")[0] != DRIFT))
    try:
        with Exchange(seat, options.timeout) as exchange:
            if seat.leads:
                progress = Progress()
                leader = Leader(exchange, request, progress.say)
                return leader.dismiss(_report(leader, selection, progress, options))
            with redirect_stdout(sys.stderr):
                return Member(exchange, request, lambda step: None).follow()
    except Disconnected as error:
        return _orphaned(seat, error)


def _seconds(text: str) -> int:
    try:
        return scalars.integer(text, LEAST_SECONDS, MOST_SECONDS)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"write {error}") from None


def _report(leader: Leader, selection: Selection, progress: Progress, options: argparse.Namespace) -> int:
    """Says all there is to say, and gives the exit code: once that is known, a launcher may end this process."""
    from preflight.render.fleet import print_fleet

    try:
        with progress, redirect_stdout(sys.stderr):
            report = leader.survey(selection, options.strict)
        if code := _shared_error(report):
            return code
        print_fleet(report, sys.stdout, options.format, options.verbose, options.quiet)
    except Disconnected:
        raise
    except InputError as error:
        say_error(f"preflight: {error}")
        return BAD_INPUT
    except Exception as error:
        report_bug(error)
        return OUR_BUG
    return report.exit_code(options.strict)


def _shared_error(report: FleetReport) -> int | None:
    """What stops every node that came, such as a misspelt key, is no finding about the nodes."""
    came = [node for node in report.nodes.values() if node.state not in ("absent", "silent")]
    for state, code in (("bad-input", BAD_INPUT), ("bug", OUR_BUG)):
        if all(node.state == state for node in came):
            say_error(f"preflight: {came[0].problem}")
            return code
    return None


def _orphaned(seat: Seat, error: Disconnected) -> int:
    if seat.local_rank == 0:
        where = f"node 0 at {seat.address}:{seat.port}"
        say_error(f"preflight: FAIL: no report, as {where} does not answer node {seat.node}: {error}")
        say_error("  check that it is up and its port is open, or start the fleet without it")
    return 1
