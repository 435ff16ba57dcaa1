"""`preflight plan`: what to rent for a job."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from preflight.cli.options import Parser, add_check_options, parse, request_from
from preflight.inputs import scalars
from preflight.plan import plan
from preflight.records.cards import Card, card_named
from preflight.records.errors import InputError
from preflight.render.plan import print_plan
from preflight.render.progress import Progress

DESCRIPTION = """\
Says what to rent: for each card, the fewest that hold the job, how long they
take, what has to change, and the RAM and disk to ask for. It uses a remembered
measurement if there is one. --gpu plans for that card alone, and --gpu H100:8
for at least eight of them.

  preflight plan --config train.yaml --price H100=2.5 --price L40S=0.9"""


def main(arguments: Sequence[str]) -> int:
    """Run the command, and return its exit code."""
    parser = Parser("plan", "[OPTIONS] [-- LAUNCH COMMAND]", DESCRIPTION)
    add_check_options(parser)
    add = parser.add_argument_group("the plan").add_argument
    add("--price", action="append", default=[], metavar="NAME=PER_GPU_HOUR", help="adds a cost, and sorts by it")
    options = parse(parser, arguments)
    prices = dict(map(_price, options.price))
    request = request_from(options)
    if not (request.configs or request.command or request.settings):
        parser.error("give a job: --config FILE, --set KEY=VALUE, or its launch command after --")
    with Progress() as progress, redirect_stdout(sys.stderr):
        found = plan(request, progress.say, prices)
    print_plan(found, sys.stdout, options.format)
    return 0


def _price(text: str) -> tuple[Card, float]:
    name, _, amount = text.partition("=")
    card = card_named(name, f"--price {text}")
    try:
        return card, scalars.number(amount.strip(" $€£"))
    except ValueError:
        raise InputError(f"--price {text}: write what one card costs for an hour, as in {card.name}=2.50") from None
