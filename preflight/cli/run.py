"""`preflight run`: check, then become the launch command."""

import argparse
import errno
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from preflight.cli import report_bug, say_error
from preflight.cli.check import run_with_progress, show
from preflight.cli.options import Parser, add_check_options, parse, request_from
from preflight.inputs.files import reason
from preflight.job import scope_for
from preflight.job.commands.launchers.options import assignment, assignments
from preflight.job.commands.reader import read_command
from preflight.records.errors import InputError
from preflight.records.report import Report
from preflight.records.request import Request
from preflight.records.units import plural

CANNOT_EXECUTE, NOT_FOUND = 126, 127  # as a shell reports them

_COUNTS = {"launch.nproc": "rank", "launch.nnodes": "node"}

DESCRIPTION = """\
Checks the job, with the report on stderr, then becomes the launch command: its
output, signals and exit code are the command's own. A failed check (exit 1) or
bad input (exit 2) stops the launch. A bug in preflight does not.

  preflight run --config train.yaml -- torchrun --nproc_per_node 6 train.py"""


def main(arguments: Sequence[str]) -> int:
    """Check a job, and start it unless it fails."""
    parser = Parser("run", "[OPTIONS] -- LAUNCH COMMAND", DESCRIPTION)
    add_check_options(parser)
    options = parse(parser, arguments)
    variables = list(takewhile(assignment, options.command))
    command = options.command[len(variables) :]
    if not command:
        parser.error("the launch command goes after --")
    environment = _inherited_environment() | assignments(variables)
    if code := _check(options):
        return code
    return _become(command, environment)


def _check(options: argparse.Namespace) -> int:
    code = 0
    try:
        request = request_from(options)
        report = run_with_progress(request)
        _refuse_contradiction(request, report)
        code = report.exit_code(options.strict)
        show(report, options, sys.stderr)
        if code and (options.format == "table" or report.job.local_rank):
            blocking = ("fail", "warn") if options.strict else ("fail",)
            flags = " ".join(f"--ignore {verdict.id}" for verdict in report.checks if verdict.status in blocking)
            say_error(f"preflight: not launched; to launch anyway, add {flags}")
    except InputError:
        raise
    except Exception as error:
        report_bug(error)
        if not code:
            say_error("preflight: launching anyway")
    return code


def _refuse_contradiction(request: Request, report: Report) -> None:
    """The command is run as it is, so a check of any other number of ranks would be of another job."""
    keys = [key for key in _COUNTS if key in request.settings]
    if not keys:
        return
    spec = read_command(request.command, scope_for(request))
    if spec.value("launch.launcher") == "none":
        return  # the script may start ranks of its own
    for key in keys:
        flag, own, checked = request.settings[key].source, spec.settings.get(key), report.job.value(key)
        # Without its own --nnodes, a launcher may be one of several that a scheduler starts.
        if not own or own.origin not in (("stated", "framework") if key == "launch.nproc" else ("stated",)):
            continue
        started = len(report.machine.visible_gpus or ()) if own.value == "auto" else own.value
        if started and started != checked:
            raise InputError(
                f"{flag} says {plural(checked, _COUNTS[key])}, but the command starts {started} ({own.source}); "
                f"drop {flag}, or change the command"
            )


def _inherited_environment() -> dict[str, str]:
    """With LC_CTYPE as we were given it: Python replaces it under the C locale."""
    environment = dict(os.environ)
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = assignments(os.fsdecode(file.read()).split("\0"))
        environment.pop("LC_CTYPE", None)
        environment |= {"LC_CTYPE": given["LC_CTYPE"]} if "LC_CTYPE" in given else {}
    return environment


def _become(command: Sequence[str], environment: dict[str, str]) -> int:
    """Returns only if the command cannot be started, or on Windows, which has no exec."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # it may be closed
            stream.flush()
    try:
        if sys.platform == "win32":
            import subprocess

            return subprocess.call(command, env=environment)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.ENOEXEC:  # a shell runs a file without a #! line itself
            return _become(["/bin/sh", "-c", 'exec "$@"', "sh", *command], environment)
        missing = isinstance(error, FileNotFoundError | ValueError)
        say_error(f"preflight: cannot run {command[0]}: {'command not found' if missing else reason(error)}")
        return NOT_FOUND if missing else CANNOT_EXECUTE
