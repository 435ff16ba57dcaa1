"""`preflight explain`: say why a launch died, from its log."""

import os
import sys
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import BinaryIO

from preflight import engine
from preflight.cli.options import Parser, add_format_option, add_job_options, add_machine_options, parse, request_from
from preflight.explain import explain_log
from preflight.explain.corroborate import corroborate, happened_on
from preflight.fixes.writing import UNKNOWN_COMMAND, launch_command
from preflight.inputs.deadline import within
from preflight.inputs.files import READ_SECONDS, read_errors
from preflight.records.errors import InputError
from preflight.records.explanation import Explanation
from preflight.records.machine import Machine
from preflight.records.request import Request
from preflight.records.spec import JobSpec
from preflight.render.explanation import print_explanation
from preflight.render.progress import Progress

DESCRIPTION = """\
Says why a launch died: the first real failure among its ranks and restarts,
with the evidence and what to change. Reads standard input without LOG.

  preflight explain train.log
  kubectl logs --previous POD | preflight explain

On the machine where it happened, it adds the OOM-kill count and the limits.
Given the job, it adds the estimate. It exits 0 whatever the log holds."""


def main(arguments: Sequence[str]) -> int:
    """Run the command, and return its exit code."""
    parser = Parser("explain", "[LOG] [OPTIONS] [-- LAUNCH COMMAND]", DESCRIPTION)
    parser.add_argument("log", nargs="?", default="-", metavar="LOG", help="a log of any size, plain or gzipped")
    add_format_option(parser)
    add_job_options(parser)
    add_machine_options(parser)
    parser.set_defaults(select=[], ignore=[], plugin=[], live=False, trace=False, online=False)
    options = parse(parser, arguments)
    request = request_from(options)
    with Progress() as progress:
        progress.say("reading the log")
        explanation = _with_evidence(_explain(options.log), request, progress)
    print_explanation(explanation, sys.stdout, options.format)
    return 0


def _explain(log: str) -> Explanation:
    name = "standard input" if log == "-" else log
    try:
        with read_errors(name), ExitStack() as stack:
            return explain_log(_standard_input() if log == "-" else stack.enter_context(_opened(name)))
    except zlib.error:
        raise InputError(f"{name}: its gzip data is damaged; pipe in what `zcat` can read of it") from None


def _standard_input() -> BinaryIO:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("explain needs a log: name a file, or pipe one in")
    return sys.stdin.buffer


def _opened(path: str) -> BinaryIO:
    return within(READ_SECONDS, lambda: open(path, "rb"))


def _with_evidence(explanation: Explanation, request: Request, progress: Progress) -> Explanation:
    has_job = request.configs or request.command or request.settings
    report = engine.run(request, progress.say) if has_job else None
    if not explanation.causes and not (request.machine or request.sysroot):
        return explanation
    machine = report.machine if report else _machine(request)
    is_the_one = request.machine or request.sysroot or happened_on(explanation, machine)
    explanation = corroborate(explanation, machine if is_the_one else None, report)
    return _with_command(explanation, launch_command(request, report.job)) if report else explanation


def _with_command(explanation: Explanation, command: str) -> Explanation:
    causes = []
    for cause in explanation.causes:
        fixes = (replace(fix, paste=fix.paste.replace(UNKNOWN_COMMAND, command)) for fix in cause.fixes)
        causes.append(cause._replace(fixes=tuple(fixes)))
    return explanation._replace(causes=tuple(causes))


def _machine(request: Request) -> Machine:
    from preflight.machine.probe import probe_host
    from preflight.machine.target import Target

    if request.machine or request.sysroot:
        return engine.read_machine(request, JobSpec())
    return probe_host(Target(JobSpec(), dict(os.environ)))
