"""`preflight plan`: what to rent for a job."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from preflight.cli.options import Parser, add_check_options, parse, request_from
from preflight.plan import plan
from preflight.render.plan import print_plan
from preflight.render.progress import Progress

DESCRIPTION = """\
Says what to rent: for each card, the fewest that hold the job, the largest
batch there, what has to change, and the RAM and /dev/shm to ask for. It uses a
remembered measurement if there is one. --gpu plans for that card alone.

  preflight plan --config train.yaml"""


def main(arguments: Sequence[str]) -> int:
    """Run the command, and return its exit code."""
    parser = Parser("plan", "[OPTIONS] [-- LAUNCH COMMAND]", DESCRIPTION)
    add_check_options(parser)
    options = parse(parser, arguments)
    request = request_from(options)
    if not (request.configs or request.command or request.settings):
        parser.error("give a job: --config FILE, --set KEY=VALUE, or its launch command after --")
    with Progress() as progress, redirect_stdout(sys.stderr):
        found = plan(request, progress.say)
    print_plan(found, sys.stdout, options.format)
    return 0
