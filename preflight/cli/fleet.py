"""`preflight fleet`: one report for all nodes, under the cluster's own launcher."""

import argparse
import atexit
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout

from preflight.cli import BAD_INPUT, OUR_BUG, report_bug, say_error
from preflight.cli.options import Parser, add_check_options, parse, request_from
from preflight.fleet.exchange import Disconnected, Exchange
from preflight.fleet.leader import Leader
from preflight.fleet.member import Member
from preflight.fleet.rank_info import RankInfo, is_launch_variable, read_rank_info
from preflight.inputs import scalars
from preflight.records.errors import InputError
from preflight.records.fleet import NODES, FleetReport
from preflight.render.progress import Progress
from preflight.render.words import job_line

DEFAULT_SECONDS, LEAST_SECONDS, MOST_SECONDS = 120, 2, 86_400
LOG_SECONDS = 15.0  # between lines of progress where there is no terminal, as under `srun`

DESCRIPTION = """\
Every node checks itself, and node 0 prints one report: the findings folded
together, how the nodes differ, and which to exclude. Start it once per node or
once per rank. Every process exits with the same code.

  srun --nodes 4 --ntasks-per-node 1 python -m preflight fleet
  torchrun --nnodes 4 --node-rank 0 --master-addr gpu01 -m preflight fleet

--nproc and --nnodes describe the job to check, not this launch. A job that
gives neither is taken to have the fleet's shape."""


def main(arguments: Sequence[str]) -> int:
    """Check a job on every node, and compare the nodes."""
    parser = Parser("fleet", "[OPTIONS] [-- LAUNCH COMMAND]", DESCRIPTION)
    help = f"give up on a node that is silent for this long [{DEFAULT_SECONDS}]"
    parser.add_argument("--timeout", type=_seconds, default=DEFAULT_SECONDS, metavar="SECONDS", help=help)
    add_check_options(parser)
    options = parse(parser, arguments)
    request, rank = request_from(options), read_rank_info(os.environ)
    if NODES in (*request.select, *request.ignore):
        raise InputError(f"{NODES} is always checked; to do without a node, start the fleet without it")
    for variable in list(filter(is_launch_variable, os.environ)):
        del os.environ[variable]
    try:
        with Exchange(rank, options.timeout) as exchange:
            if rank.leads:
                progress = Progress()
                say = progress.say if options.quiet or sys.stderr.isatty() else _log()
                leader = Leader(exchange, request, say, job_line)
                return leader.dismiss(_report(leader, progress, options))
            with redirect_stdout(sys.stderr):
                return Member(exchange, request, lambda step: None, job_line).follow()
    except Disconnected as error:
        return _orphaned(rank, error)


def _seconds(text: str) -> int:
    try:
        return scalars.integer(text, LEAST_SECONDS, MOST_SECONDS)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"write {error}") from None


def _log() -> Callable[[str], None]:
    last = time.monotonic()

    def say(step: str) -> None:
        nonlocal last
        if time.monotonic() - last >= LOG_SECONDS:
            last = time.monotonic()
            say_error(f"preflight: {step}")

    return say


def _report(leader: Leader, progress: Progress, options: argparse.Namespace) -> int:
    """Says all there is to say, and gives the exit code: once that is known, a launcher may end this process."""
    from preflight.render.fleet import print_fleet

    try:
        with progress, redirect_stdout(sys.stderr):
            report = leader.survey(options.strict)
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
    came = [node for node in report.nodes.values() if not node.is_lost]
    for state, code in (("bad-input", BAD_INPUT), ("bug", OUR_BUG)):
        if all(node.state == state for node in came):
            say_error(f"preflight: {came[0].problem}")
            return code
    return None


def _orphaned(rank: RankInfo, error: Disconnected) -> int:
    if rank.local_rank == 0:
        name = rank.slurm_hosts[0] if rank.slurm_hosts else "node 0"
        say_error(
            f"preflight: FAIL: no report: {name} leads the fleet, and does not answer\n"
            f"  from {rank.slurm_name or f'node {rank.node}'} to {rank.address}:{rank.port}: {error}\n"
            f"  check that {name} is up and that the port is open, or start without it"
        )
    atexit.register(os._exit, 1)  # a call into the store that returns while Python shuts down would abort the process
    return 1
