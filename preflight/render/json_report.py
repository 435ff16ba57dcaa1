"""The JSON report."""

import json
from collections.abc import Mapping
from typing import Any

from preflight.machine.environment import shown_variables
from preflight.machine.file import machine_data
from preflight.machine.sharing import without_secrets
from preflight.records.estimate import Estimate
from preflight.records.measurement import Measurement
from preflight.records.report import Report, Verdict
from preflight.records.settings import Setting
from preflight.records.timing import Timing

SCHEMA = 1


def json_text(data: Any) -> str:
    """Return data as indented JSON."""
    return (
        json.dumps(data, indent=2, default=lambda value: dict(value) if isinstance(value, Mapping) else str(value))
        + "\n"
    )


def report_data(report: Report) -> dict[str, Any]:
    """Return a report as JSON's types."""
    settings = report.job.settings if report.job.is_described else {}
    host, shm, gpu, _ = report.estimates
    return {
        "schema": SCHEMA,
        "status": report.status,
        "job": {key: _setting(key, settings[key]) for key in sorted(settings)},
        "machine": machine_data(without_secrets(report.machine)),
        "estimates": {
            "host": host and _estimate(host),
            "shm": shm and _estimate(shm),
            "gpu": gpu and _gpu_estimate(gpu),
        },
        "time": report.time and _time(report.time),
        "measurement": report.measurement and _measurement(report.measurement),
        "rehearsed": _rehearsed(report.measurement),
        "checks": [verdict_data(verdict) for verdict in report.checks],
    }


def _time(timing: Timing) -> dict[str, Any]:
    return {
        "step": timing.step._asdict(),
        "total": timing.total and timing.total._asdict(),
        "basis": timing.basis,
        "bound": timing.bound,
        "doubts": list(timing.doubts),
        "workers": timing.workers,
    }


def _rehearsed(measurement: Measurement | None) -> dict[str, Any] | None:
    rehearsal = measurement.rehearsal if measurement else None
    return {"reached": rehearsal.reached, "missed": rehearsal.missed} if rehearsal else None


def _measurement(measurement: Measurement) -> dict[str, Any]:
    from preflight.measurements.file import measurement_data

    return measurement_data(measurement) | {"changes": measurement.changes._asdict()}


def _setting(key: str, setting: Setting) -> dict[str, Any]:
    value = shown_variables(setting.value) if key == "launch.env" else setting.value
    return {"value": value, "origin": setting.origin, "source": str(setting.source)}


def _gpu_estimate(estimate: Estimate) -> dict[str, Any]:
    data = _estimate(estimate)
    data.update(allocated=estimate.allocated, reserved=estimate.reserved, parameters=estimate.parameters)
    if estimate.fits_up_to is not None:
        data["fits_up_to"] = dict(estimate.fits_up_to)
    return data


def _estimate(estimate: Estimate) -> dict[str, Any]:
    terms: dict[str, int] = {}
    for term in estimate.terms:
        terms[term.name] = terms.get(term.name, 0) + term.expected
    return {
        "low": estimate.low,
        "expected": estimate.expected,
        "high": estimate.high,
        "phase": estimate.phase,
        "terms": terms,
        "measured": [term.name for term in estimate.terms if term.measured],
    }


def verdict_data(verdict: Verdict) -> dict[str, Any]:
    """Return one check's verdict as JSON's types."""
    return {
        "id": verdict.id,
        "status": verdict.status,
        "undecided": verdict.is_undecided,
        "summary": verdict.summary,
        "details": list(verdict.details),
        "fixes": [{"text": fix.full_text} | ({"set": dict(fix.set)} if fix.set else {}) for fix in verdict.fixes],
    }
