"""What stands before a launcher, and what follows it."""

import json
import shlex

import pytest

from preflight.job import read_job
from preflight.job.commands.launchers import split_command
from preflight.job.native import read_settings
from preflight.records.errors import InputError
from preflight.records.request import Request
from preflight.records.units import GiB, MiB
from tests.job.support import command, line_for, origin, values, warnings, write
from tests.support import HEALTHY, SET, context_for, run_preflight


@pytest.mark.parametrize(
    ("prefix", "hides_python"),
    [
        ("A=1 B=2", False),
        ("env -u X -i A=1", False),
        ("nohup nice -n 10 timeout -k 5 2h", False),
        ("taskset -c 0-7 numactl --cpunodebind=0 stdbuf -oL", False),
        ("time", False),
        ("srun -u --label -N1 --gres=gpu:3", False),
        ("preflight run --nproc 3 --", False),
        ("python -m preflight run --", False),
        ("uv run --frozen --with rich", True),
        ("conda run -n train --no-capture-output", True),
        ("apptainer exec --nv -B /data image.sif", True),
        ("srun --container-image=x.sqsh", True),
        ("some-profiler --rate 10", True),
        ("/image/entrypoint.sh", True),
    ],
)
def test_prefixes(prefix, hides_python):
    spec = command(f"{prefix} torchrun --nproc_per_node 3 train.py")
    assert values(spec, "launch.nproc", "launch.script") == (3, "train.py")
    assert bool(spec.python_wrapper) == hides_python


def test_variables_reach_the_launcher_and_the_checks_but_secrets_do_not():
    spec = command("env PET_NPROC_PER_NODE=5 NCCL_DEBUG=INFO HF_TOKEN=abc torchrun train.py")
    assert values(spec, "launch.nproc", "launch.env") == (5, {"NCCL_DEBUG": "INFO"})
    assert command("env -u PET_NPROC_PER_NODE torchrun t.py", PET_NPROC_PER_NODE="5").value("launch.nproc") == 1


def test_sruns_tasks_are_the_ranks_without_a_launcher():
    spec = command("srun -N 2 -n 8 --gpus-per-task=1 -c 6 --mem-per-cpu=2G python train.py")
    assert values(spec, "launch.nproc", "launch.nnodes", "resources.gpus", "resources.cpus") == (4, 2, 4, 24)
    assert spec.value("resources.memory") == 48 * GiB
    assert line_for(spec, "launch.nproc", 2) == "-n 4"


def test_tasks_that_slurm_may_spread_are_a_guess():
    assert origin(command("srun -n 16 python train.py"), "launch.nproc") == "guessed"


def test_a_launcher_in_every_task_is_pointed_out():
    assert "4 copies" in warnings(command("srun --ntasks-per-node=4 torchrun --nproc_per_node=4 train.py"))[0]


def test_mpirun():
    spec = command("mpirun -np 16 -npernode 8 --mca btl ^openib -x NCCL_DEBUG=INFO python train.py")
    assert values(spec, "launch.nproc", "launch.nnodes", "launch.env") == (8, 2, {"NCCL_DEBUG": "INFO"})


def test_docker_run():
    write("project/job.yaml", "train.batch_size: 9")
    spec = command(
        "docker run --rm -it --gpus '\"device=0,2\"' -m 32gb -e NCCL_DEBUG -v ./project:/srv image "
        "torchrun --nproc_per_node gpu train.py --config /srv/job.yaml",
        NCCL_DEBUG="INFO",
        PET_NNODES="9",
    )
    assert values(spec, "resources.gpus", "resources.memory", "resources.shm") == (2, 32 * GiB, 64 * MiB)
    assert values(spec, "launch.nnodes", "launch.env", "train.batch_size") == (1, {"NCCL_DEBUG": "INFO"}, 9)
    assert line_for(spec, "resources.shm", 2 * GiB) == "--shm-size=2g"
    assert command("docker run --gpus all --ipc=host --shm-size 1g image python t.py").value("resources.shm") is None


def test_plain_python_leaves_the_ranks_open():
    spec = command("/venv/bin/python -u train.py -b 32 -j 4")
    assert values(spec, "launch.nproc", "train.batch_size", "loader.num_workers") == (None, 32, 4)
    assert spec.python == "/venv/bin/python"


def test_a_flag_overrides_the_config_that_the_command_names():
    write("train.yaml", "batch_size: 8\nnum_workers: 2\nlr: 0.1\n")
    spec = command("torchrun train.py --config train.yaml --batch_size 64 --eval_batch_size 512")
    assert values(spec, "train.batch_size", "loader.num_workers") == (64, 2)
    assert line_for(spec, "train.batch_size", 32) == "--batch_size 32"


def test_a_hydra_script_names_its_own_config():
    write("src/train.py", '@hydra.main(version_base=None, config_path="../conf", config_name="main")\ndef f(): ...')
    write("conf/main.yaml", "defaults: [_self_]\ndata: {batch_size: 8, num_workers: 3}\n")
    assert values(command("python src/train.py data.batch_size=4"), "train.batch_size", "loader.num_workers") == (4, 3)


@pytest.mark.parametrize("hidden", ["--config gone.yaml", "$MORE"])
def test_defaults_prove_nothing_beside_arguments_that_were_not_read(hidden):
    flags = "--model_name_or_path some/model --per_device_train_batch_size 2"
    job = context_for(command(f"torchrun train.py {flags} {hidden}")).job
    assert job.is_certain("train.batch_size")
    assert not any(map(job.is_certain, ("optimizer.name", "train.strategy", "train.activation_checkpointing")))


def test_a_broken_config_is_a_warning_as_the_command_may_still_be_right():
    write("train.yaml", "a: [")
    assert "not valid YAML" in warnings(command("python train.py --config train.yaml"))[0]


@pytest.mark.parametrize("line", ["bash train.sh", "torchrun", "./a.out", "docker run image python train.py"])
def test_only_a_python_program_can_be_split(line):
    with pytest.raises(InputError, match="names no Python script"):
        split_command(shlex.split(line))


def test_nothing_of_the_host_reaches_a_machine_file(tmp_path):
    write("machine.json", json.dumps(HEALTHY))
    write("hf/accelerate/default_config.yaml", "distributed_type: FSDP\nnum_processes: 3\n")
    write("train.sh", "export NCCL_DEBUG=$LEVEL\naccelerate launch train.py --batch_size ${BATCH:-8}")
    host = {"PET_NPROC_PER_NODE": "5", "HF_HOME": str(tmp_path / "hf"), "BATCH": "99", "LEVEL": "INFO"}
    host |= {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "SLURM_NTASKS": "7", "CUDA_VISIBLE_DEVICES": "0"}
    for job in (["--config", "train.sh"], ["--", "srun", "torchrun", "train.py"]):
        clean, busy = (run_preflight("--format=json", "--machine=machine.json", *job, env=env) for env in ({}, host))
        assert json.loads(busy.stdout) == json.loads(clean.stdout)


@pytest.mark.parametrize(
    ("line", "answer", "no_answer"),
    [
        ("torchrun --nproc_per_node $N train.py", {"launch.nproc": 2}, {"launch.nnodes": 2}),
        ("docker run image python train.py", {"launch.device": "cpu"}, {"launch.device": "cuda"}),
    ],
)
def test_a_warning_goes_once_it_is_answered(line, answer, no_answer):
    def count(settings):
        request = Request(command=tuple(line.split()), settings=read_settings(settings, SET))
        return len(warnings(read_job(request)))

    write("train.py")
    assert (count(answer), count(no_answer)) == (0, 1)
