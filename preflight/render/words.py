"""The sentences about a report that the table and Markdown share."""

import os
from collections import Counter

from preflight.inputs.yaml_reader import yaml_value
from preflight.machine.environment import shown_variables
from preflight.records.job import Job
from preflight.records.keys import KEYS
from preflight.records.machine import Machine
from preflight.records.measurement import Measurement
from preflight.records.report import Report, Verdict
from preflight.records.result import Fix
from preflight.records.units import count_text, plural, size_text


def job_line(job: Job, machine: Machine | None = None, measurement: Measurement | None = None) -> str:
    """Describe the job in a line: `6 ranks on GPU, from train.yaml`. A card that is not here is named."""
    if not job.is_described:
        return "no job given, so the machine alone is checked"
    ranks = plural(job.launch.nproc, "rank")
    if job.launch.nnodes > 1:
        ranks = f"{job.launch.nnodes} nodes × {ranks}"
    device = "GPU" if job.uses_cuda else "CPU"
    if job.uses_cuda and machine and machine.gpus and machine.is_imagined:
        device = (machine.gpus[0].name or device).removeprefix("NVIDIA ")
    return f"{ranks} on {device}{origin_of(job, measurement)}"


def origin_of(job: Job, measurement: Measurement | None) -> str:
    """Return the end of a header that says where the job was read: `, from train.yaml`."""
    files = ", ".join(str(source) for source in job.sources if source.kind != "option")
    return (f", from {files}" if files else "") + _when_measured(measurement)


def _when_measured(measurement: Measurement | None) -> str:
    """Say when a kept measurement was taken: `; measured 2026-03-01 14:05 UTC`. Empty if the job has none."""
    if not measurement or not measurement.fingerprint.taken_at:
        return ""
    if measurement.is_fresh and not measurement.changes.to_the_job:
        return ""
    minute = measurement.fingerprint.taken_at[: len("2026-03-01T14:05")].replace("T", " ")
    if measurement.changes.to_the_job:
        return f"; changed since it was measured {minute} UTC"
    return f"; measured {minute} UTC"


def is_need(verdict: Verdict) -> bool:
    """Say whether a check knows how much the job needs, and was skipped only for want of a limit to compare with."""
    return verdict.status == "skip" and verdict.findings[0].gauge is not None


def value_text(job: Job, key: str) -> str:
    """Return a key's value as a user would write it."""
    value, kind = job.value(key), KEYS[key].kind
    if kind == "size" and value is not None:
        return size_text(value)
    if kind == "count" and value >= 10**6:
        return count_text(value)
    if kind == "variables":
        return " ".join(f"{name}={text}" for name, text in shown_variables(value).items())
    return value if isinstance(value, str) else yaml_value(value)


def guesses(report: Report) -> list[tuple[str, str, str]]:
    """List the key, value and source of all that was guessed. A measurement leaves nothing worth listing."""
    job = report.job
    if report.measurement and not report.measurement.changes.to_the_job:
        return []
    guessed = [key for key in KEYS if job.origin(key) == "guessed"]
    files = {job.settings[key].source.file for key in guessed}
    # Beside its guesses, such a file may use a job key by its very name.
    exact = [
        key for key, setting in job.settings.items() if setting.source.file in files and setting.source.name == key
    ]
    keys = [key for key in KEYS if key in guessed or key in exact]
    return [(key, value_text(job, key), _short_source(job, key)) for key in keys]


def _short_source(job: Job, key: str) -> str:
    """Leave out the job script's name and a config's folder, which the header has just given."""
    source = job.settings[key].source
    if source.kind == "config" and any(one.name.startswith(f"{source.file} (") for one in job.sources):
        return str(source).removeprefix(os.path.join(os.path.dirname(source.file), ""))
    scripts = [one.name for one in job.sources if one.kind == "command"]
    if source.kind == "command" and len(scripts) == 1:
        return str(source).removeprefix(f"{scripts[0]}: ")
    return str(source)


def settings(job: Job) -> list[tuple[str, str, str]]:
    """The key, value and source of all that is in effect."""
    rows = []
    for key in KEYS:
        if job.is_described and (setting := job.settings.get(key)) and setting.value not in ((), {}):
            mark = f" ({setting.origin})" if setting.origin in ("guessed", "measured") else ""
            rows.append((key, value_text(job, key), f"{_short_source(job, key)}{mark}"))
    return rows


def conclusion(report: Report) -> str:
    """Return the last line, which tells a problem that was found from a question that is open."""
    counts = Counter(verdict.status for verdict in report.findings)
    found = []
    if counts["fail"]:
        found.append(f"{counts['fail']} failed")
    if counts["warn"]:
        found.append(plural(counts["warn"], "warning"))
    passed = sum(verdict.status == "pass" for verdict in report.checks)
    if found:
        return f"found {plural(len(report.findings), 'problem')}: {', '.join(found)}, {passed} passed"
    undecided = [verdict.id for verdict in report.checks if verdict.is_undecided]
    if "memory.gpu" in undecided and report.estimates.gpu is None:
        return "found no problem, but could not size the model"
    if undecided:
        return f"found no problem, but could not decide {', '.join(undecided)}"
    return f"found no problem: {passed} passed" if passed else "nothing could be checked; -v says why"


def open_questions(report: Report) -> tuple[list[tuple[str, str]], list[Fix]]:
    """Return the id and summary of all that could not be told, and the fewest fixes that settle it."""
    undecided = [(verdict.id, one) for verdict in report.checks for one in verdict.problems if one.is_undecided]
    offered = Counter(fix for _, finding in undecided for fix in map(_as_advice, finding.fixes[:1]))
    fixes = [fix for fix, _ in offered.most_common()]
    # A measurement sees the job as it really is, so it settles the rest too.
    measuring = [fix for fix in fixes if fix.paste.startswith("preflight measure")]
    return [(id, finding.summary) for id, finding in undecided], measuring[:1] or fixes


def _as_advice(fix: Fix) -> Fix:
    return Fix(fix.text, paste=fix.paste)
