"""`preflight measure`: rehearse the launch command's whole run, then check with what was measured."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace

from preflight import engine
from preflight.cli import say_error
from preflight.cli.check import show
from preflight.cli.options import Parser, add_check_options, parse, request_from
from preflight.inputs.files import write_text
from preflight.records.errors import InputError
from preflight.render.progress import Progress

STEPS = 5
TIME_LIMIT_SECONDS = 600.0
SHOWN_LINES = 30
UNSETTLED = 4  # the exit code where nothing failed, but the script died or never stepped

DESCRIPTION = """\
Rehearses your launch command's whole run in a few dozen real steps: its worst
batch, its evaluations and saves, and its last step. Then checks the job with
the GPU memory, RAM and disk that it would take. No GPU is needed: a CUDA build
of torch gets a virtual one.

This really runs your code. What it writes to files is thrown away, what it
sends over the network goes nowhere, and it is killed without a chance to clean
up. Linux only.

  preflight measure --gpu H100:8 -- torchrun --nproc_per_node 8 train.py"""

STOPPED_EARLY = "preflight: stopped early, as the job cannot fit; it may need much more\n"


def main(arguments: Sequence[str]) -> int:
    """Measure, print the report, and return the exit code."""
    options = _options(arguments)
    from preflight.measure.session import measure
    from preflight.measurements.file import job_file_text
    from preflight.runner.spec import RunOptions

    # A checkpoint or an upload for a step that was never trained would otherwise be real.
    cycle = not (options.keep_writes or options.allow_network) if options.cycle is None else options.cycle
    run = RunOptions(options.steps or STEPS, options.timeout, cycle, options.keep_writes, options.allow_network)
    run = run._replace(may_shorten=options.steps is None)
    signal.signal(signal.SIGTSTP, signal.SIG_IGN)  # Ctrl-Z would stop the guard and leave the script running
    with Progress() as progress, redirect_stdout(sys.stderr):
        facts = engine.gather(replace(request_from(options), fresh=True), progress.say)
        if earlier := facts.measurement:
            raise InputError(f"{earlier.source} holds an earlier measurement; leave it out to measure again")
        result = measure(facts, run, _Stages(progress, options.quiet).say, options.virtual)
        report = engine.report_on(result.facts)
    if lines := result.output.strip().splitlines()[-SHOWN_LINES:]:
        say_error("".join(["preflight: the script's last output:\n", *(f"  {line}\n" for line in lines)]))
    if result.measurement.outcome.stopped_early:
        say_error(STOPPED_EARLY)
    show(report, options, sys.stdout)
    if options.output:
        write_text(options.output, job_file_text(result.measurement, options.output))
    outcome = result.measurement.outcome
    return report.exit_code(options.strict) or (UNSETTLED if outcome.death or not outcome.steps else 0)


def _options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("measure", "[OPTIONS] [--steps N] [-o FILE] -- LAUNCH COMMAND", DESCRIPTION)
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help=f"steps to run before any is skipped [{STEPS}]")
    add("--timeout", type=float, default=TIME_LIMIT_SECONDS, metavar="SECONDS", help="the time limit [%(default).0f]")
    add("--virtual", action="store_true", help="use a virtual GPU although a real one is here")
    add(
        "--cycle", action=argparse.BooleanOptionalAction, help="rehearse the whole run [default], or stop after --steps"
    )
    add("--keep-writes", action="store_true", help="let the script write to the real files")
    add("--allow-network", action="store_true", help="let the script use the network and local servers freely")
    add("-o", "--output", metavar="FILE", help="keep the measurement, as a job file for --config")
    add_check_options(parser)
    options = parse(parser, arguments)
    if not options.command:
        parser.error("the launch command goes after --")
    if (options.steps is not None and options.steps < 1) or not options.timeout > 0:
        parser.error("--steps and --timeout must be more than 0")
    if sys.platform != "linux":
        raise InputError("measure reads /proc, so it runs only on Linux and WSL")
    if options.output is not None:
        _refuse_bad_output(options.output, (*options.config, *options.command))
    return options


def _refuse_bad_output(path: str, inputs: Sequence[str]) -> None:
    """Before the run, which may take minutes."""
    target = os.path.realpath(path)
    if path == "-" or path.lower().endswith(".toml") or os.path.isdir(target):
        raise InputError(f"-o {path}: name a .yaml or .json file")
    if not os.access(os.path.dirname(target), os.W_OK):
        raise InputError(f"-o {path}: its folder is missing or cannot be written; choose another")
    if os.path.exists(target) and any(os.path.realpath(word.rpartition("=")[2]) == target for word in inputs):
        raise InputError(f"-o {path}: the job itself reads this file; choose another")


class _Stages:
    """A terminal has one line that changes. A log gets a line for each stage."""

    def __init__(self, progress: Progress, is_quiet: bool) -> None:
        self._progress, self._stage = progress, ""
        self._logs = not is_quiet and not (sys.stderr and sys.stderr.isatty())

    def say(self, stage: str, figure: str) -> None:
        """Show the stage that the script is at, and what it holds."""
        line = f"{stage}; {figure}" if figure else stage
        self._progress.say(line)
        if self._logs and stage != self._stage:
            say_error(f"preflight: {line}")
        self._stage = stage
