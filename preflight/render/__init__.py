"""Showing a report: as a table, as JSON or as Markdown."""

from typing import TextIO

from preflight.records.report import Report
from preflight.render.stream import write


def print_report(
    report: Report, stream: TextIO, format: str = "table", verbose: bool = False, quiet: bool = False
) -> None:
    """Print a report as a table, JSON or Markdown."""
    if format == "json":
        from preflight.render.json_report import json_text, report_data

        write(stream, json_text(report_data(report)))
    elif format == "markdown":
        from preflight.render.markdown import markdown

        write(stream, markdown(report, verbose, quiet))
    else:
        from preflight.render.table import print_table

        print_table(report, stream, verbose, quiet)
