"""Checking a job from Python."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from preflight import engine
from preflight.estimate.placement import parse_ram
from preflight.job.native import read_settings
from preflight.records.cards import parse_choice
from preflight.records.report import Report
from preflight.records.request import Request
from preflight.records.source import Source

Path = str | os.PathLike[str]


def run_checks(
    config: Path | Iterable[Path] | None = None,
    *,
    nproc: int | str | None = None,
    nnodes: int | None = None,
    set: Mapping[str, Any] | None = None,
    command: str | Iterable[str] = (),
    machine: Path | None = None,
    gpu: str | None = None,
    ram: str | int | None = None,
    python: Path | None = None,
    sysroot: Path | None = None,
    select: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    plugins: Path | Iterable[Path] = (),
    live: bool = False,
    trace: bool = False,
    online: bool = False,
    fresh: bool = False,
    quiet: bool = False,
) -> Report:
    """Check a job, or the machine alone. The arguments are the command's options.

    Problems are printed on stderr, by local rank 0 alone, unless `quiet`. Bad input raises `InputError`.
    """
    if isinstance(command, str):
        import shlex

        command = shlex.split(command)
    flags = {"launch.nproc": nproc, "launch.nnodes": nnodes}
    source = Source("option", "run_checks")
    request = Request(
        configs=_several(config),
        command=_several(command),
        settings=read_settings(set or {}, source) | read_settings(flags, source),
        machine=None if machine is None else os.fspath(machine),
        gpu=None if gpu is None else parse_choice(gpu),
        ram=None if ram is None else parse_ram(ram),
        python=None if python is None else os.fspath(python),
        sysroot=None if sysroot is None else os.fspath(sysroot),
        select=_several(select),
        ignore=_several(ignore),
        plugins=_several(plugins),
        live=live,
        trace=trace,
        online=online,
        fresh=fresh,
    )
    report = engine.run(request)
    if not quiet and not report.job.local_rank and report.status in ("warn", "fail"):
        from preflight.render import print_report

        print_report(report, sys.stderr, quiet=True)
    return report


def _several(values: Path | Iterable[Path] | None) -> tuple[str, ...]:
    several = [values] if isinstance(values, str | os.PathLike) else values or ()
    return tuple(os.fspath(value) for value in several)
