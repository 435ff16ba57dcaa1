"""Being called inside a rank."""

import json
import sys

import pytest

from preflight.job.rank import read_rank
from preflight.records.settings import Setting
from preflight.records.spec import JobSpec
from tests.job.support import values
from tests.support import JOB_FILE, run_preflight

JOB = JobSpec(sources=(JOB_FILE,))
TORCHRUN = {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "8"}
TASK = {"SLURM_LOCALID": "2", "SLURM_STEP_ID": "0", "SLURM_NNODES": "3", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}


def job_with(**settings):
    return JobSpec(
        {f"launch.{key}": Setting(value, "stated", JOB_FILE) for key, value in settings.items()}, (JOB_FILE,)
    )


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TORCHRUN, (1, 4, 2)),
        ({"LOCAL_RANK": "0", "LOCAL_SIZE": "2", "CROSS_SIZE": "3"}, (0, 2, 3)),
        (TASK, (2, 4, 3)),
        (TASK | {"SLURM_NODEID": "2"}, (2, 3, 3)),
        (TASK | TORCHRUN, (1, 4, 2)),
        (
            {"OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_SIZE": "4"},
            (0, 2, 2),
        ),
    ],
)
def test_ranks_come_from_the_launchers_variables(variables, expected):
    rank = read_rank(variables, JOB)
    assert (rank.local_rank, *values(rank, "launch.nproc", "launch.nnodes")) == expected


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_LOCALID": "0", "SLURM_PROCID": "0", "SLURM_TASKS_PER_NODE": "8"},  # the batch script
        TASK | {"SLURM_PTY_PORT": "4000"},  # srun --pty bash
        TASK | {"SLURM_STEP_ID": "4294967290"},  # salloc's shell
        {"RANK": "0", "WORLD_SIZE": "4"},  # a Kubeflow pod, before torchrun
        {"LOCAL_RANK": "-1", "WORLD_SIZE": "4"},
    ],
)
def test_what_only_looks_like_a_rank(variables):
    assert read_rank(variables, JOB) == JobSpec()


def test_a_task_that_will_start_the_ranks_is_none_itself():
    assert read_rank(TASK, job_with(launcher="torchrun")) == JobSpec()
    assert read_rank(TASK | {"SLURM_STEP_TASKS_PER_NODE": "1(x3)"}, job_with(nproc=8)) == JobSpec()


def test_the_job_script_that_started_this_rank_does_not_hide_it():
    assert read_rank(TORCHRUN, job_with(launcher="torchrun")).local_rank == 1
    assert read_rank(TASK, job_with(launcher="srun")).local_rank == 2
    assert read_rank(TORCHRUN, job_with(launcher="torchrun"), has_command=True) == JobSpec()


def test_under_a_real_torchrun_one_rank_reports():
    pytest.importorskip("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    ranks = ["-m", "preflight", "--format=json", "--set=launch.device=cpu"]
    done = run_preflight("run", "--select=dist.fork", "--", *torchrun, *ranks)
    report = json.loads(done.stdout)
    assert report["job"]["launch.nproc"] == {"value": 2, "origin": "stated", "source": "LOCAL_WORLD_SIZE"}
    assert [check["status"] for check in report["checks"] if check["id"] == "dist.rendezvous"] == ["skip"]


def test_a_job_given_by_flags_fails_inside_a_rank_as_it_does_outside():
    flags = ("--set", "launch.device=cpu", "--set", "model.params=900B", "--select", "memory.host")
    assert run_preflight(*flags, env=TORCHRUN | {"LOCAL_RANK": "0"}).returncode == 1
