"""What many tests share: a healthy machine, and ways to judge a job on it."""

import os
import subprocess
import sys
from dataclasses import fields

from preflight import engine
from preflight.job.native import read_settings
from preflight.machine.file import machine_from
from preflight.plugins import load_checks
from preflight.records.job import Description, Job
from preflight.records.request import Request
from preflight.records.source import Source
from preflight.records.spec import JobSpec
from preflight.sizing import size_files

JOB_FILE = Source("job file", file="job.yaml")
CONFIG = Source("config", file="train.yaml")
SET = Source("option", "--set")

HEALTHY = {
    "cpus": 64,
    "memory": {"total": "1024GiB", "swap": 0},
    "shm": {"size": "256GiB"},
    "gpus": [{"name": "NVIDIA A100-SXM4-80GB", "memory": "81920MiB", "capability": "8.0", "count": 8}],
    "driver": {"version": "570.86.15", "cuda": "12.8", "libraries": ["libcuda.so.1"]},
    "python": {"version": "3.11"},
    "torch": {"version": "2.8.0", "cuda": "12.8", "archs": ["sm_70", "sm_80", "sm_90", "sm_120"], "nccl": "2.27.3"},
    "extensions": [],
    "network": {"interfaces": ["lo", "ens5"], "infiniband": False, "busy_ports": []},
    "limits": {"open_files": 1048576, "locked_memory": "unlimited"},
    "env": {},
}


def overlay(base, top):
    merged = dict(base)
    for key, value in (top or {}).items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = overlay(base[key], value) if nested else value
    return merged


def facts_for(job=None, machine=None):
    """`job` is a dict of job keys, a JobSpec, a Job or None for no job. `machine` is laid over the healthy one."""
    if isinstance(job, Job):
        job = JobSpec(job.settings, **{field.name: getattr(job, field.name) for field in fields(Description)})
    if not isinstance(job, JobSpec):
        job = JobSpec() if job is None else JobSpec(read_settings(job, JOB_FILE), sources=(JOB_FILE,))
    described = machine_from(overlay(HEALTHY, machine), "machine.yaml")
    return engine.Facts(Request(machine="machine.yaml"), load_checks(), job, described, size_files(job))


def context_for(job=None, machine=None):
    return engine.context_of(facts_for(job, machine))


def verdicts(job=None, machine=None):
    """Each check's Verdict by id. A check that crashes fails the test."""
    checks = engine.report_on(facts_for(job, machine)).checks
    assert not [verdict for verdict in checks if "the check crashed" in text_of(verdict)]
    return {verdict.id: verdict for verdict in checks}


def text_of(verdict):
    return "\n".join([verdict.summary, *verdict.details, *(fix.full_text for fix in verdict.fixes)])


def run_preflight(*arguments, env=None, timeout=300, prefix=(), **options):
    """The real command, in a process of its own."""
    command = [*prefix, sys.executable, "-m", "preflight", *map(str, arguments)]
    environment = os.environ | {"PREFLIGHT_DEBUG": "1"} | (env or {})
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout, **options)
