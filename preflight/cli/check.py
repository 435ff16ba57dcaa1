"""`preflight`: check a job, or the machine alone."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TextIO

from preflight.cli import COMMANDS
from preflight.cli.options import Parser, add_check_options, parse, request_from
from preflight.records.report import Report
from preflight.records.request import Request

DESCRIPTION = """\
Says whether a PyTorch training job will survive on this machine, and what to
change if not. The launch command is read, not run. With no job, the machine
alone is checked.

  preflight --nproc 6 --config train.yaml
  preflight -- torchrun --nproc_per_node 6 train.py --batch_size 24"""

EPILOG = (
    "other commands:\n"
    + "".join(f"  {name:<10}{purpose}\n" for name, purpose in COMMANDS.items())
    + "\nexit codes: 0 pass or warn, 1 a check failed, 2 bad input, 3 a bug of ours"
)


def main(arguments: Sequence[str]) -> int:
    """Check a job, and print the report."""
    parser = Parser("", "[OPTIONS] [-- LAUNCH COMMAND]", DESCRIPTION, EPILOG)
    add_check_options(parser)
    options = parse(parser, arguments)
    report = run_with_progress(request_from(options))
    show(report, options, sys.stdout)
    return report.exit_code(options.strict)


def run_with_progress(request: Request) -> Report:
    """Run the checks, and name slow steps on the terminal meanwhile."""
    from preflight import engine
    from preflight.render.progress import Progress

    with Progress() as progress, redirect_stdout(sys.stderr):  # a plugin's print must not spoil the JSON
        return engine.run(request, progress.say)


def show(report: Report, options: argparse.Namespace, stream: TextIO) -> None:
    """Print a report as the options ask."""
    from preflight.render import print_report

    if not report.job.local_rank:
        print_report(report, stream, options.format, verbose=options.verbose, quiet=options.quiet)
