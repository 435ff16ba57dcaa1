"""Testing a check without the machine or the job that it is about."""

from collections.abc import Mapping
from typing import Any

from preflight import engine
from preflight.job.native import read_settings
from preflight.judge import Selection, judge
from preflight.machine.file import machine_from
from preflight.plugins import Check, CheckFunction
from preflight.records.context import Context
from preflight.records.report import Verdict
from preflight.records.request import Request
from preflight.records.source import Source
from preflight.records.spec import JobSpec
from preflight.sizing import size_files

__all__ = ["make_context", "run_check"]

Values = Mapping[str, Any]

_JOB = Source("job file", "job")


def make_context(job: Values | None = None, machine: Values | None = None, *, guessed: Values | None = None) -> Context:
    """Make the context of a job, given as job keys, on a machine, given as the keys of a machine file.

    `guessed` holds more job keys, on which no failure may rest. A misspelt key raises `InputError`.
    """
    settings = read_settings(job or {}, _JOB)
    for key, setting in read_settings(guessed or {}, _JOB).items():
        settings[key] = setting._replace(origin="guessed")
    spec = JobSpec(settings, sources=(_JOB,) if job is not None or guessed else ())
    described = machine_from(dict(machine or {}), "machine")
    return engine.context_of(engine.Facts(Request(machine="machine"), [], spec, described, size_files(spec)))


def run_check(
    check: CheckFunction, job: Values | None = None, machine: Values | None = None, *, guessed: Values | None = None
) -> Verdict:
    """Run one check as preflight would, and return its entry of the report.

    Where preflight would report that the check crashed, this raises the check's own error.
    """
    one = Check(getattr(check, "preflight_id", "test"), check)
    return judge(make_context(job, machine, guessed=guessed), [one], Selection(), survives=False)[0]
