"""The steps of a check, in order: read the job, probe the machine, size files; then resolve, estimate and judge."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from preflight.estimate import estimate
from preflight.estimate.placement import place
from preflight.fixes.largest import fits_up_to
from preflight.fixes.writing import measure_command
from preflight.inputs.files import look_up
from preflight.job import read_job
from preflight.job.merge import merge_settings
from preflight.job.native import read_settings
from preflight.job.resolve import resolve
from preflight.judge import Selection, judge
from preflight.machine.nvidia.child import Survey
from preflight.measurements import recall
from preflight.plugins import Check, load_checks
from preflight.records.capacity import MemoryKind
from preflight.records.context import Context
from preflight.records.errors import InputError
from preflight.records.live import Outcome
from preflight.records.machine import Machine
from preflight.records.measurement import Measurement
from preflight.records.report import Report
from preflight.records.request import Request
from preflight.records.result import SEVERITY
from preflight.records.settings import Setting
from preflight.records.sizes import Sizes
from preflight.records.source import Source
from preflight.records.spec import JobSpec
from preflight.records.timing import Timing
from preflight.sizing import size_files

A_FIX = Source("option", "a fix")

Say = Callable[[str], None]  # told what is being done, for a progress line


class Facts(NamedTuple):
    """All that was read from the outside world. The rest is pure."""

    request: Request
    checks: list[Check]
    spec: JobSpec
    machine: Machine
    sizes: Sizes
    live: tuple[Outcome, ...] | None = None
    measurement: Measurement | None = None

    def with_measurement(self, measurement: Measurement) -> "Facts":
        """Return the facts with this measurement, and with the job keys that it saw."""
        from preflight.measurements.settings import with_launch_in_doubt, with_observed_settings

        spec = with_observed_settings(self.spec, measurement)
        if not measurement.is_fresh:
            machine = place(self.machine, self.spec, self.request).machine
            spec = with_launch_in_doubt(spec, measurement, self.request, machine)
        return self._replace(spec=spec, measurement=measurement)


def run(request: Request, say: Say = lambda step: None) -> Report:
    """Check a job. Of a job script's several launches, the one that fares worst is reported."""
    facts = gather(request, say)
    reports = [report_on(facts)]
    for spec in facts.spec.other_launches:
        other = facts._replace(spec=spec, sizes=size_files(spec, request.online), measurement=None)
        reports.append(report_on(other))
    return max(reports, key=lambda report: (SEVERITY[report.status], len(report.findings)))


def gather(request: Request, say: Say = lambda step: None) -> Facts:
    """Read the job, the machine and the files."""
    if not request.is_local and (request.live or request.sysroot):
        here = "--live" if request.live else "--sysroot"
        elsewhere = {"--machine": request.machine, "--gpu": request.gpu, "--ram": request.ram}
        there = next(option for option, value in elsewhere.items() if value)
        raise InputError(f"{here} looks at this machine and {there} at another; pass only one")
    # The slowest probe needs nothing from the job. A sysroot may yet be refused, which would strand it.
    survey = Survey(os.environ) if request.is_local and not request.sysroot else None
    try:
        checks = load_checks(request.plugins)
        Selection(request.select, request.ignore).refuse_unknown(checks)
        say("reading the job")
        spec = _with_a_rank_per_card(read_job(request), request)
    except BaseException:
        if survey:
            survey.abandon()
        raise
    say("reading the machine")
    machine = read_machine(request, spec, survey, say)
    say("sizing the model and the dataset")
    facts = Facts(request, checks, spec, machine, size_files(spec, request.online))
    if measurement := recall(request, spec, place(machine, spec, request).machine):
        facts = facts.with_measurement(measurement)
    if request.trace:
        from preflight.trace import trace_step

        facts = facts._replace(sizes=trace_step(context_of(facts), request, say))
    if request.live:
        from preflight.live.smoke import run_tests

        ctx = context_of(facts)
        facts = facts._replace(live=run_tests(ctx, say, selection_of(request, ctx).reason_to_skip))
    return facts


def _with_a_rank_per_card(spec: JobSpec, request: Request) -> JobSpec:
    """Whoever asks about `--gpu H100:8`, for a job that says nothing of its launch, means eight ranks."""
    count = request.gpu.count_per_node if request.gpu else None
    if not count or not spec.sources or {"launch.nproc", "launch.launcher"} & spec.settings.keys():
        return spec
    ranks = Setting(count, "guessed", Source("default", "--gpu", remark="one per card"))
    return replace(spec, settings={**spec.settings, "launch.nproc": ranks})


def read_machine(
    request: Request, spec: JobSpec, survey: Survey | None = None, say: Say = lambda step: None
) -> Machine:
    """Load the machine file, or probe this machine."""
    if request.machine:
        from preflight.machine.file import load_machine

        return load_machine(request.machine)
    from preflight.machine.probe import probe
    from preflight.machine.target import Target

    if request.sysroot and not look_up(os.path.isdir, request.sysroot):
        raise InputError(f"--sysroot {request.sysroot}: no such folder")
    target = Target(spec, dict(os.environ), request.python, request.sysroot, reads_gpus=request.is_local)
    return probe(target, survey, say)


def context_of(facts: Facts, is_trial: bool = False, only: tuple[MemoryKind, ...] | None = None) -> Context:
    """Resolve and estimate. `only` names the memories that a search needs, which is quicker."""
    machine, runs_elsewhere = place(facts.machine, facts.spec, facts.request)
    job = resolve(facts.spec, machine, facts.sizes)

    def retry(changes: Mapping[str, Any], only: tuple[MemoryKind, ...] | None) -> Context:
        settings = merge_settings(facts.spec.settings, read_settings(changes, A_FIX))
        spec = replace(facts.spec, settings=settings, sources=facts.spec.sources or (A_FIX,))
        return context_of(facts._replace(spec=spec), is_trial=True, only=only)

    ctx = Context(
        job=job,
        machine=machine,
        node=facts.machine,
        estimates=estimate(job, facts.sizes, machine, facts.measurement, only),
        sizes=facts.sizes,
        live=facts.live,
        measurement=facts.measurement,
        is_local=facts.request.is_local,
        runs_elsewhere=runs_elsewhere,
        is_trial=is_trial,
        measure_command="" if is_trial else measure_command(facts.request, job),
        _retry=retry,
        _time=_time_of,
    )
    if is_trial or ctx.estimates.gpu is None:
        return ctx
    gpu = replace(ctx.estimates.gpu, fits_up_to=fits_up_to(ctx))
    return replace(ctx, estimates=ctx.estimates._replace(gpu=gpu))


def _time_of(ctx: Context) -> Timing | None:
    if not (ctx.estimates.gpu and ctx.machine.visible_gpus):
        return None
    from preflight.estimate.time import estimate_time

    return estimate_time(ctx)


def selection_of(request: Request, ctx: Context) -> Selection:
    """Return the checks that the flags, the environment and the job choose."""
    # These may name plugins that only some machines have, so an unknown id is no error.
    standing = (*os.environ.get("PREFLIGHT_IGNORE", "").replace(",", " ").split(), *ctx.job.value("ignore"))
    return Selection(request.select, request.ignore + standing)


def report_on(facts: Facts) -> Report:
    """Judge facts. Pure, but for PREFLIGHT_IGNORE."""
    ctx = context_of(facts)
    verdicts = judge(ctx, facts.checks, selection_of(facts.request, ctx))
    machine = ctx.machine if ctx.job.is_described else facts.machine
    return Report(ctx.job, machine, ctx.estimates, verdicts, facts.measurement, ctx.time)
