"""`preflight diff`: what differs between machine files."""

import sys
from collections.abc import Sequence

from preflight.cli.options import Parser, add_format_option
from preflight.fleet.compare import compare
from preflight.machine.file import load_machine
from preflight.render.diff import print_diff

DESCRIPTION = """\
Shows what differs between machine files, what matters first, and names the odd
one out. What always varies, such as free memory, is left out. Exits 1 if a
difference matters.

  preflight diff known-good.json new-node.json
  preflight diff snapshots/*.json"""


def main(arguments: Sequence[str]) -> int:
    """Compare machine files."""
    parser = Parser("diff", "[OPTIONS] FILE FILE...", DESCRIPTION)
    parser.add_argument("files", nargs="*", metavar="FILE", help="a machine file, as `preflight snapshot` writes")
    add_format_option(parser)
    parser.add_argument("-v", "--verbose", action="store_true", help="name every machine")
    parser.add_argument("-q", "--quiet", action="store_true", help="show only what matters")
    options = parser.parse_intermixed_args(arguments)
    if len(options.files) < 2:
        parser.error("name two or more machine files")
    machines = {path: load_machine(path) for path in dict.fromkeys(options.files)}
    comparison = compare(machines)
    hosts = {path: machine.hostname for path, machine in machines.items()}
    print_diff(comparison, hosts, sys.stdout, options.format, options.verbose, options.quiet)
    return int(bool(comparison.important))
