"""`preflight snapshot`: write this machine as a machine file."""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from preflight import engine
from preflight.cli import say_error
from preflight.cli.options import Parser, add_job_options, add_machine_options, parse, request_from
from preflight.inputs.files import write_text
from preflight.job import read_job
from preflight.machine.file import machine_data
from preflight.machine.sharing import without_secrets
from preflight.records.arguments import USUAL_USES
from preflight.records.spec import JobSpec
from preflight.render.json_report import json_text
from preflight.render.progress import Progress
from preflight.render.stream import write

DESCRIPTION = """\
Writes this machine as a machine file (JSON) that holds no secret. Check a job
against it anywhere with --machine, or compare it with `preflight diff`.

  preflight snapshot -o gpu01.json

A job is not needed. Given one, the snapshot also looks at that job's
interpreter, output folder and libraries."""


def main(arguments: Sequence[str]) -> int:
    """Write this machine to a file."""
    parser = Parser("snapshot", "[-o FILE] [OPTIONS] [-- LAUNCH COMMAND]", DESCRIPTION)
    parser.add_argument("-o", "--output", default="-", metavar="FILE", help="where to write it [standard output]")
    parser.add_argument("stray", nargs="?", help=argparse.SUPPRESS)
    add_machine_options(parser, machine_file=False)
    add_job_options(parser)
    parser.set_defaults(machine=None, select=[], ignore=[], plugin=[], live=False, trace=False, online=False)
    options = parse(parser, arguments)
    if options.stray is not None:
        parser.error(f"unexpected {options.stray}; the file to write goes after -o")
    request = request_from(options)
    has_job = request.configs or request.command or request.settings  # the `srun` task that we are is no job
    with Progress() as progress:
        progress.say("reading the machine")
        spec = read_job(request) if has_job else JobSpec()
        machine = engine.read_machine(request, replace(spec, library_uses=spec.library_uses + USUAL_USES))
    machine = replace(without_secrets(machine), taken_at=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))
    text = json_text(machine_data(machine))
    if options.output == "-":
        write(sys.stdout, text)
    else:
        write_text(options.output, text)
    for part, why in (machine.unread or {}).items():
        say_error(f"preflight: the snapshot says nothing of {part}: {why}")
    return 0
