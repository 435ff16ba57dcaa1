"""What the tests of the CUDA checks share."""

from preflight.job.native import read_settings
from preflight.records.settings import Setting
from preflight.records.spec import JobSpec
from tests.support import CONFIG, verdicts

JOB = {"launch.nproc": 1}
NO_GPU = {"gpus": [], "driver": {"version": None, "cuda": None, "libraries": [], "problem": "missing"}}


def cards(name, capability, count=1, **fields):
    return {"name": name, "memory": "24GiB", "capability": capability, "count": count, **fields}


def foreign(stated=JOB, guessed=None, **fields):
    """A job in someone's own format, where our defaults prove nothing."""
    settings = read_settings(stated, CONFIG)
    settings |= {key: Setting(value, "guessed", CONFIG) for key, value in (guessed or {}).items()}
    return JobSpec(settings, sources=(CONFIG,), **fields)


def cuda_verdicts(job, machine=None):
    """Every problem comes with a fix, and every summary fits its row."""
    found = {id: verdict for id, verdict in verdicts(job, machine).items() if id.startswith("cuda.")}
    for verdict in found.values():
        assert all(finding.fixes for finding in verdict.problems)
        assert all(len(finding.summary) <= 64 for finding in verdict.findings), verdict
    return found


def judged(id, job, machine=None):
    return cuda_verdicts(job, machine)[f"cuda.{id}"]


def problems(job, machine=None):
    return {id: verdict.status for id, verdict in cuda_verdicts(job, machine).items() if verdict.problems}
