"""The sentences about a report that the table and Markdown share."""

from collections import Counter

from preflight.fixes.writing import yaml_value
from preflight.machine.environment import shown_variables
from preflight.records.job import Job
from preflight.records.keys import KEYS
from preflight.records.report import Report
from preflight.records.units import count_text, plural, size_text


def job_line(job: Job) -> str:
    """`6 ranks on GPU, from train.yaml`"""
    if not job.is_described:
        return "no job given, so the machine alone is checked"
    ranks = plural(job.launch.nproc, "rank")
    ranks = f"{job.launch.nnodes} nodes × {ranks}" if job.launch.nnodes > 1 else ranks
    files = ", ".join(str(source) for source in job.spec.sources if source.kind != "option")
    line = f"{ranks} on {'GPU' if job.uses_cuda else 'CPU'}" + (f", from {files}" if files else "")
    return line + measured_words(job)


def measured_words(job: Job) -> str:
    """Say when a kept measurement was taken: `; measured 2026-03-01 14:05 UTC`. Empty if the job has none."""
    measurement = job.spec.measurement
    if not measurement or not measurement.taken_at:
        return ""
    minute = measurement.taken_at[: len("2026-03-01T14:05")].replace("T", " ")
    if measurement.changes:
        return f"; changed since it was measured {minute} UTC"
    return f"; measured {minute} UTC"


def value_text(job: Job, key: str) -> str:
    value, kind = job.value(key), KEYS[key].kind
    if kind == "size" and value is not None:
        return size_text(value)
    if kind == "count" and value >= 10**6:
        return count_text(value)
    if kind == "variables":
        return " ".join(f"{name}={text}" for name, text in shown_variables(value).items())
    return value if isinstance(value, str) else yaml_value(value)


def guesses(job: Job) -> list[tuple[str, str, str]]:
    """The key, value and source of all that was read by convention."""
    guessed = [key for key in KEYS if job.origin(key) == "guessed"]
    files = {job.settings[key].source.file for key in guessed}
    # Beside its guesses, such a file may use a job key by its very name.
    exact = [
        key for key, setting in job.settings.items() if setting.source.file in files and setting.source.name == key
    ]
    keys = [key for key in KEYS if key in guessed or key in exact]
    return [(key, value_text(job, key), str(job.settings[key].source)) for key in keys]


def settings(job: Job) -> list[tuple[str, str, str]]:
    """The key, value and source of all that is in effect."""
    rows = []
    for key in KEYS:
        if job.is_described and (setting := job.settings.get(key)) and setting.value not in ((), {}):
            mark = f" ({setting.origin})" if setting.origin in ("guessed", "measured") else ""
            rows.append((key, value_text(job, key), f"{setting.source}{mark}"))
    return rows


def tally(report: Report) -> str:
    """`1 failed, 2 warnings, 9 passed, 5 skipped`"""
    counts = Counter(verdict.status for verdict in report.checks)
    parts = [
        (counts["fail"], f"{counts['fail']} failed"),
        (counts["warn"], plural(counts["warn"], "warning")),
        (counts["pass"], f"{counts['pass']} passed"),
        (counts["skip"], f"{counts['skip']} skipped"),
    ]
    return ", ".join(text for count, text in parts if count)
