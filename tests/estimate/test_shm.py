"""What is kept in /dev/shm, and a real DataLoader in one of 64 MiB."""

import json
import subprocess
import sys

import pytest

from benchmarks.host_memory.peak import can_have_private_shm, with_private_shm
from preflight.job.native import read_settings
from preflight.records.spec import JobSpec
from preflight.records.units import GiB, MiB
from tests.support import CONFIG, context_for, verdicts

BATCHES = {"train.batch_size": 2, "loader.sample_shape": [MiB], "loader.dtype": "uint8", "loader.num_workers": 4}

# Its first step lasts until the workers have tried to fill the queue, however loaded the machine is.
LOADER = """
import multiprocessing, sys, torch
workers, batch_size = map(int, sys.argv[1:])
multiprocessing.set_start_method("fork")
tried = multiprocessing.Semaphore(0)

def collate(samples):
    try:
        return torch.utils.data.default_collate(samples)
    finally:
        tried.release()

samples = [torch.zeros(2**20, dtype=torch.uint8)] * (30 * batch_size)
for step, batch in enumerate(torch.utils.data.DataLoader(samples, batch_size, num_workers=workers, collate_fn=collate)):
    for _ in range(2 * workers + 1 if step == 0 else 0):
        tried.acquire()
print(step + 1)
"""


def shm(job, machine=None):
    return context_for(job, machine).estimates.shm


def test_each_rank_queues_its_workers_batches_and_holds_one():
    estimate = shm(BATCHES | {"launch.nproc": 3, "launch.device": "cpu", "loader.prefetch_factor": 3})
    assert (estimate.expected, estimate.high) == (3 * 13 * 2 * MiB, 3 * 14 * 2 * MiB)


def test_only_the_batch_in_use_is_certain_as_a_slow_loader_never_fills_its_queue():
    assert shm(BATCHES | {"launch.nproc": 3, "launch.device": "cpu"}).low == 3 * 2 * MiB
    assert shm(BATCHES | {"dataset.samples": 1}).low == MiB


def test_unstated_workers_are_not_taken_for_none():
    job = {key: value for key, value in BATCHES.items() if key != "loader.num_workers"}
    theirs = shm(JobSpec(read_settings(job, CONFIG), sources=(CONFIG,)))
    assert (theirs.expected, theirs.high) == (0, 10 * 2 * MiB)
    assert shm(job).uncounted == ("the loader's workers",)
    unsized = JobSpec(read_settings({"train.batch_size": 2}, CONFIG), sources=(CONFIG,))
    assert [gap.key for gap in shm(unsized, {"shm": {"size": "64MiB"}}).gaps] == ["loader.num_workers"]


def test_batches_of_unknown_size_warn_only_where_shm_is_small():
    job = {"loader.num_workers": 4}
    assert verdicts(job, {"shm": {"size": "64MiB"}})["memory.shm"].status == "warn"
    assert verdicts(job)["memory.shm"].status != "warn"


def test_a_shared_cache_is_held_once():
    job = {"dataset.cache": "shared", "dataset.samples": 1024, "dataset.sample_bytes": MiB, "launch.nproc": 4}
    assert shm(job).low == GiB


@pytest.mark.parametrize(
    ("nccl", "nodes", "env", "status"),
    [
        ("2.27.3", 1, {}, "warn"),
        ("2.27.3", 2, {}, "warn"),
        ("2.27.3", 1, {"NCCL_RUNTIME_CONNECT": "0"}, "fail"),
        ("2.18.1", 1, {}, "warn"),
        ("2.18.1", 1, {"NCCL_SHM_DISABLE": "1"}, "pass"),
        ("2.18.1", 1, {"NCCL_P2P_DISABLE": "1"}, "fail"),
    ],
)
def test_nccl_in_dockers_default(nccl, nodes, env, status):
    machine = {"shm": {"size": "64MiB"}, "torch": {"nccl": nccl}, "env": env}
    assert verdicts({"launch.nproc": 8, "launch.nnodes": nodes}, machine)["memory.shm"].status == status


@pytest.mark.parametrize(("workers", "batch_size", "status"), [(4, 6, "pass"), (4, 8, "warn"), (1, 65, "fail")])
def test_a_real_loader_that_fills_its_queue_runs_only_where_we_pass(workers, batch_size, status):
    pytest.importorskip("torch")
    if not can_have_private_shm():
        pytest.skip("needs the right to mount a private /dev/shm")

    def run(*arguments):
        command = with_private_shm([sys.executable, *arguments], size="64m")
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    job = BATCHES | {"loader.num_workers": workers, "train.batch_size": batch_size, "launch.device": "cpu"}
    check = run("-m", "preflight", "--format=json", *(f"--set={key}={value}" for key, value in job.items()))
    assert {one["id"]: one["status"] for one in json.loads(check.stdout)["checks"]}["memory.shm"] == status
    loader = run("-c", LOADER, workers, batch_size)
    if status == "pass":
        assert (loader.returncode, loader.stdout) == (0, "30\n"), loader.stderr
    else:
        assert loader.returncode
        assert "shared memory" in loader.stderr


def test_a_job_that_evaluates_passes_only_with_room_for_both_queues():
    machine = {"shm": {"size": "24MiB", "free": "24MiB"}}
    assert verdicts(BATCHES, machine)["memory.shm"].status == "pass"
    assert verdicts(BATCHES | {"train.eval_batch_size": 2}, machine)["memory.shm"].status == "warn"
