"""`preflight list`: the installed checks."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from preflight.cli.options import Parser, add_format_option, add_plugin_option, parse
from preflight.plugins import load_checks
from preflight.render.stream import write


def main(arguments: Sequence[str]) -> int:
    """List the installed checks."""
    parser = Parser("list", "[OPTIONS]", "Shows the installed checks, and what each one asks.")
    add_plugin_option(parser)
    add_format_option(parser)
    options = parse(parser, arguments)
    with redirect_stdout(sys.stderr):
        rows = [(one.id, one.question) for one in load_checks(options.plugin)]
    if options.format == "json":
        from preflight.render.json_report import SCHEMA, json_text

        checks = [{"id": id, "description": question} for id, question in rows]
        write(sys.stdout, json_text({"schema": SCHEMA, "checks": checks}))
    elif options.format == "markdown":
        from preflight.render.markdown import table

        write(sys.stdout, table(("Check", "Passes when"), rows) + "\n")
    else:
        from preflight.render.page import Page

        with Page(sys.stdout) as page:
            page.grid(((id, "bold"), question) for id, question in rows)
    return 0
