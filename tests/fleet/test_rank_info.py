import pytest

from preflight.fleet.own_launch import with_fleet_shape
from preflight.fleet.rank_info import read_rank_info
from preflight.job.native import read_settings
from preflight.records.errors import InputError
from preflight.records.spec import JobSpec
from tests.fleet.launch import srun_variables
from tests.support import JOB_FILE

BY_HAND = {"RANK": "2", "WORLD_SIZE": "3", "MASTER_ADDR": "gpu01", "MASTER_PORT": "1234"}
TORCHRUN = BY_HAND | {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4", "GROUP_RANK": "1"}


@pytest.mark.parametrize(
    ("environ", "place"),
    [
        (BY_HAND, (2, 3, 0, 3)),
        (TORCHRUN, (1, 2, 1, 8)),
        (srun_variables(2, 1234, local_rank=1, per_node=2), (2, 3, 1, 6)),
        (srun_variables(1, 1234, nodes=2) | TORCHRUN, (1, 2, 1, 8)),
        (srun_variables(2, 1234) | {"RANK": "0", "WORLD_SIZE": "24"}, (2, 3, 0, 3)),  # exported by the batch script
    ],
)
def test_node_nodes_local_rank_and_processes(environ, place):
    assert read_rank_info(environ)[:4] == place


def test_srun_alone_gives_every_node_the_same_meeting_place():
    def meeting_place(node, **more):
        rank = read_rank_info(srun_variables(node, "") | {"MASTER_ADDR": ""} | more)
        return rank.address, rank.port

    assert meeting_place(0) == meeting_place(2) != meeting_place(2, SLURM_JOB_ID="78")
    assert meeting_place(0)[0] == "gpu01"


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({}, "none is seen here"),
        (srun_variables(0, 1) | {"SLURM_STEP_ID": "", "ENVIRONMENT": "BATCH"}, "none is seen here"),
        (srun_variables(0, 1) | {"SLURM_STEP_NODELIST": "gpu[1-"}, "SLURM_STEP_NODELIST"),
        (BY_HAND | {"RANK": "two"}, "RANK is 'two'"),
        (BY_HAND | {"RANK": "3"}, "numbers start at 0"),
        (BY_HAND | {"MASTER_ADDR": ""}, "set MASTER_ADDR"),
        (BY_HAND | {"LOCAL_RANK": "1"}, "set LOCAL_WORLD_SIZE"),
    ],
)
def test_bad_variables_are_named(environ, message):
    with pytest.raises(InputError, match=message):
        read_rank_info(environ)


def test_a_job_without_a_shape_takes_the_fleets():
    def shape(settings, environ):
        spec = with_fleet_shape(
            JobSpec(settings=read_settings(settings, JOB_FILE), sources=(JOB_FILE,)), read_rank_info(environ)
        )
        return spec.value("launch.nnodes"), spec.value("launch.nproc")

    assert shape({}, TORCHRUN) == (2, 4)
    assert shape({}, BY_HAND) == (3, None)
    assert shape({"launch.nnodes": 1, "launch.nproc": 8}, TORCHRUN) == (1, 8)
    assert with_fleet_shape(JobSpec(), read_rank_info(TORCHRUN)) == JobSpec()
