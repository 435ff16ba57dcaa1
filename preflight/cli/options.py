"""The options that the checking commands share."""

import argparse
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from preflight import __version__
from preflight.cli import COMMANDS, COMPLETING
from preflight.estimate.placement import parse_ram
from preflight.job.merge import merge_settings
from preflight.job.native import read_assignment, read_settings
from preflight.records.cards import parse_choice
from preflight.records.errors import InputError
from preflight.records.request import Request
from preflight.records.settings import Setting
from preflight.records.source import Source
from preflight.records.spelling import nearest

HELP_WIDTH = 78


class Parser(argparse.ArgumentParser):
    """Bad usage is one line, not a page of usage."""

    def __init__(self, command: str, usage: str, description: str, epilog: str | None = None) -> None:
        prog = f"preflight {command}".strip()
        # Without a width, argparse imports shutil and three compressors to ask for it.
        formatter = partial(argparse.RawDescriptionHelpFormatter, width=HELP_WIDTH)
        super().__init__(prog, f"{prog} {usage}", description, epilog, formatter_class=formatter, allow_abbrev=False)
        self.add_argument("--version", action="version", version=f"preflight {__version__}")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


class _Once(argparse.Action):
    """An option whose second value would silently replace the first."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            raise InputError(
                f"{option} is given twice; check one at a time, or compare with `preflight diff` or `plan`"
            )
        setattr(namespace, self.dest, value)


def add_job_options(parser: Parser) -> None:
    """Add the options that describe a job."""
    add = parser.add_argument_group("the job").add_argument
    add("--config", action="append", default=[], metavar="FILE", help="a config, job script or manifest; repeatable")
    add("--nproc", metavar="N", help="processes per node")
    add("--nnodes", metavar="N", help="nodes")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a job key; repeatable")


def add_machine_options(parser: Parser, machine_file: bool = True) -> None:
    """Add the options that say which machine and Python environment to look at."""
    add = parser.add_argument_group("the machine").add_argument
    parser.set_defaults(gpu=None, ram=None)
    if machine_file:
        add("--machine", action=_Once, metavar="FILE", help="judge this machine file instead of this machine")
        add("--gpu", action=_Once, metavar="NAME[:N]", help="judge for these cards, such as H100:8 or 4090")
        add("--ram", action=_Once, metavar="SIZE", help="judge for a node with this much RAM, such as 256G")
    add("--python", metavar="PATH", help="the Python environment to inspect")
    add("--sysroot", metavar="DIR", help="read /proc, /sys, /etc and /mnt under DIR")


def add_plugin_option(parser: "Parser | argparse._ArgumentGroup") -> None:
    """Add `--plugin`."""
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE.py", help="load checks from a file")


def add_format_option(parser: "Parser | argparse._ArgumentGroup") -> None:
    """Add `--format`."""
    parser.add_argument("--format", type=str.lower, choices=("table", "json", "markdown"), default="table")


def add_check_options(parser: Parser) -> None:
    """Every option of a plain check."""
    add_job_options(parser)
    add_machine_options(parser)
    checks = parser.add_argument_group("the checks")
    add = checks.add_argument
    add("--select", action="append", default=[], metavar="ID", help="run only these: an id, or a prefix such as cuda")
    add("--ignore", action="append", default=[], metavar="ID", help="skip these, or one subject: cuda.extensions:apex")
    add("--strict", action="store_true", help="warnings exit 1")
    add_plugin_option(checks)
    add("--live", action="store_true", help="really test imports, GPUs, an all-reduce and a loader")
    add("--trace", action="store_true", help="trace one step of the model; imports the model's code")
    add("--online", action="store_true", help="ask the Hugging Face Hub for a model's metadata")
    add("--fresh", action="store_true", help="use no remembered measurement")
    output = parser.add_argument_group("the output")
    add_format_option(output)
    output.add_argument("-v", "--verbose", action="store_true", help="show everything, with its sources")
    output.add_argument("-q", "--quiet", action="store_true", help="show only problems")


def parse(parser: Parser, arguments: Sequence[str]) -> argparse.Namespace:
    """All that follows `--` is the launch command, in `command`."""
    if COMPLETING in os.environ:
        from preflight.cli.completion import complete

        complete(parser, list(COMMANDS))
    split = list(arguments).index("--") if "--" in arguments else len(arguments)
    options, strays = parser.parse_known_args(arguments[:split])
    if strays:
        parser.error(_stray_message(parser, strays[0]))
    options.command = tuple(arguments[split + 1 :])
    return options


def _stray_message(parser: Parser, word: str) -> str:
    if word in COMMANDS:
        return f"unexpected {word}; it comes first, as in `preflight {word} ...`"
    known = [*parser._option_string_actions] if word.startswith("-") else COMMANDS
    if word.startswith("--nproc"):
        return f"unknown option {word}; did you mean --nproc?"
    if word.endswith((".yaml", ".yml", ".json", ".toml", ".sh", ".sbatch")) and not word.startswith("-"):
        return f"unexpected {word}; did you mean --config {word}?"
    if near := nearest(word.partition("=")[0], known, cutoff=0.75):
        return f"unexpected {word}; did you mean {near}?"
    return f"unknown option {word}" if word.startswith("-") else f"unexpected {word}; a launch command goes after --"


def request_from(options: argparse.Namespace) -> Request:
    """Turn parsed options into a request."""
    settings: dict[str, Setting] = {}
    for assignment in options.set:
        settings = merge_settings(settings, read_assignment(assignment))
    for name in ("nproc", "nnodes"):
        settings |= read_settings({f"launch.{name}": getattr(options, name)}, Source("option", f"--{name}"))
    return Request(
        configs=tuple(options.config),
        command=options.command,
        settings=settings,
        machine=options.machine,
        gpu=None if options.gpu is None else parse_choice(options.gpu),
        ram=None if options.ram is None else parse_ram(options.ram),
        python=options.python,
        sysroot=options.sysroot,
        select=_ids(options.select),
        ignore=_ids(options.ignore),
        plugins=tuple(options.plugin),
        live=options.live,
        trace=options.trace,
        online=options.online,
        fresh=getattr(options, "fresh", False),
    )


def _ids(lists: Sequence[str]) -> tuple[str, ...]:
    return tuple(id for listed in lists for id in listed.replace(",", " ").split())
