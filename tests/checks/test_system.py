import pytest

from preflight import engine
from preflight.records.measurement import Measurement, Rehearsal, RunOutcome
from tests.support import facts_for, text_of, verdicts

LOADER = {"launch.nproc": 8, "loader.num_workers": 8}
MODEL = {"model.params": "1B", "train.output_dir": "/scratch/run"}
SNAPSHOT = {"taken_at": "2026-01-01T00:00:00Z"}


@pytest.mark.parametrize(
    ("job", "machine", "status", "says"),
    [
        (LOADER, {"limits": {"open_files": 1024}}, "pass", "1,024 open files"),
        (LOADER, {"limits": {"open_files": 256, "open_files_hard": 4096}}, "warn", "ulimit -n 4096"),
        (LOADER, {"limits": {"open_files": 24, "open_files_hard": 24}, "runtime": "docker"}, "fail", "--ulimit nofile"),
        (LOADER, {"limits": {"processes": 400}}, "warn", "ulimit -u"),
        (LOADER, {"limits": {"processes": 100}, "runtime": "docker"}, "fail", "--pids-limit"),
        (LOADER, {"limits": {"processes": 100}, **SNAPSHOT}, "warn", "ulimit -u"),
        (LOADER, {"limits": {"address_space": "16GiB"}}, "warn", "ulimit -v unlimited"),
        (LOADER, {"limits": {"locked_memory": "64KiB"}, "network": {"infiniband": True}}, "pass", "64 KiB"),
        ({"launch.nnodes": 2}, {"limits": {"locked_memory": "64KiB"}}, "pass", "64 KiB"),
        ({"launch.nnodes": 2}, {"limits": {"locked_memory": "64KiB"}, "network": {"infiniband": True}}, "warn", "-l"),
        (LOADER, {"limits": None}, "skip", "unknown"),
        (LOADER, {"limits": {"processes": 100}, "login_node": True}, "skip", "unknown"),
    ],
)
def test_limits(job, machine, status, says):
    verdict = verdicts(job, machine)["system.limits"]
    assert verdict.status == status and says in text_of(verdict)


@pytest.mark.parametrize(
    ("machine", "status", "says"),
    [
        ({"cpus": 64}, "pass", "8 ranks × 8 workers on 64 CPUs"),
        ({"cpus": 16}, "warn", "use 2 workers"),
        ({"cpus": 2.5, "runtime": "kubernetes"}, "warn", "cpu: 72"),
        ({"env": {"SLURM_CPUS_ON_NODE": "8"}, "runtime": "slurm"}, "warn", "--cpus-per-task=72"),
        ({"env": {"OMP_NUM_THREADS": "64"}}, "warn", "OMP_NUM_THREADS=8"),
        ({"cpus": None}, "skip", "unknown"),
    ],
)
def test_cpus(machine, status, says):
    verdict = verdicts(LOADER, machine)["system.cpu"]
    assert verdict.status == status and says in text_of(verdict)


def disks(free):
    return {"disks": [{"path": "/", "free": "1TiB"}, {"path": "/scratch", "free": free}, {"path": "/scr", "free": 0}]}


@pytest.mark.parametrize(
    ("job", "machine", "status"),
    [
        (MODEL, disks("100GiB"), "pass"),
        (MODEL, disks("1GiB"), "fail"),
        (MODEL | {"model.params": "1M"}, disks("200MiB"), "warn"),
        (MODEL, disks("1GiB") | SNAPSHOT, "warn"),
        (MODEL | {"train.keep_checkpoints": 20}, disks("100GiB"), "warn"),
        (MODEL | {"train.output_dir": "/home/run"}, disks("1GiB"), "pass"),
        (MODEL | {"train.output_dir": "s3://bucket/run"}, disks("1GiB"), "skip"),
        ({"model.params": "1B"}, {"disks": [{"path": "/", "folder": ".", "free": "1GiB"}]}, "warn"),
        ({"train.output_dir": "/scratch/run"}, disks("100GiB"), "skip"),
        (MODEL, {"disks": [{"path": "/", "folder": "/scratch/run", "free": "1TiB", "writable": False}]}, "warn"),
        (MODEL, {"disks": [{"folder": "/scratch/run"}]}, "warn"),
        (MODEL, {}, "skip"),
    ],
)
def test_disks(job, machine, status):
    verdict = verdicts(job, machine)["system.disk"]
    assert verdict.status == status and bool(verdict.fixes) == (status in ("warn", "fail"))


def test_fewer_checkpoints_are_offered_and_fit():
    job = MODEL | {"train.keep_checkpoints": 20}
    fewer = verdicts(job, disks("100GiB"))["system.disk"].fixes[0].set
    assert verdicts(job | fewer, disks("100GiB"))["system.disk"].status == "pass"


@pytest.mark.parametrize(("steps", "gib", "status"), [(1000, 20, "pass"), (None, 20, "warn"), (None, 200, "warn")])
def test_a_rehearsal_that_stopped_halfway_does_not_pass_the_disk(steps, gib, status):
    run = Measurement(outcome=RunOutcome(finished=True), rehearsal=Rehearsal(steps=steps, kept_bytes=gib * 2**30))
    facts = facts_for(MODEL | {"train.steps": 1000, "train.save_every": 10}, disks("100GiB")).with_measurement(run)
    assert next(one for one in engine.report_on(facts).checks if one.id == "system.disk").status == status
