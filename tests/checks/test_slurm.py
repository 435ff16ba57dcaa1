"""`job.slurm`, and the nodes that a job has under a scheduler."""

from pathlib import Path

import pytest

from tests.job.support import command, config, origin, scratch_folder, values, write  # noqa: F401
from tests.support import text_of, verdicts

TWO_NODES = "-N 2 --ntasks-per-node=1 --gres=gpu:8"
TORCHRUN = "torchrun --nproc_per_node 8 --master_addr $HEAD"
C10D = "torchrun --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint $HEAD"


def batch(directives, line):
    return config("job.sh", f"#!/bin/bash\n#SBATCH {directives}\n{line}\n")


@pytest.mark.parametrize(
    ("directives", "line", "status", "said"),
    [
        (TWO_NODES, f"srun {C10D} --nnodes 4 train.py", "fail", "waits for 4 nodes, but Slurm starts it on 2"),
        (TWO_NODES, f"srun {C10D} train.py", "warn", "on 2 nodes, but it expects 1"),
        (TWO_NODES, f"{C10D} --nnodes 2 train.py", "warn", "without srun"),
        (TWO_NODES, f"srun {TORCHRUN} --nnodes 2 --node_rank $SLURM_PROCID train.py", "fail", "call itself node 0"),
        (TWO_NODES, f"srun {TORCHRUN} --nnodes 2 train.py", "warn", "call itself node 0"),
        (
            TWO_NODES,
            "srun accelerate launch --num_machines 2 --machine_rank $SLURM_NODEID train.py",
            "warn",
            "machine_rank",
        ),
        ("--gres=gpu:8", f"srun {C10D} --nnodes 2 train.py", "warn", "#SBATCH --nodes=2"),
        ("-N 1", "torchrun --nproc_per_node 4 train.py", "warn", "#SBATCH --gpus-per-node=4"),
        ("-N 1 --gres=gpu:16 --mem=9T", "torchrun train.py", "warn", "16 GPUs, of 8"),
    ],
)
def test_what_slurm_and_the_launcher_disagree_on(directives, line, status, said):
    found = verdicts(batch(directives, line))["job.slurm"]
    assert (found.status, said in text_of(found)) == (status, True)


@pytest.mark.parametrize(
    ("directives", "line"),
    [
        (TWO_NODES, f"srun {C10D} --nnodes $SLURM_NNODES --node_rank $SLURM_PROCID train.py"),
        (TWO_NODES, f"srun bash -c '{TORCHRUN} --nnodes 2 --node_rank $SLURM_PROCID train.py'"),
        (TWO_NODES, f'LINE="{TORCHRUN} --nnodes 2 --node_rank \\$SLURM_NODEID train.py"\nsrun bash -c "$LINE"'),
        (TWO_NODES, f"for n in 0 1; do srun -N1 -n1 {TORCHRUN} --nnodes 2 --node_rank $n train.py & done"),
        (TWO_NODES, f"ssh other ./worker.sh &\n{TORCHRUN} --nnodes 2 --node_rank 0 train.py"),
        (TWO_NODES, "deepspeed --num_nodes 2 train.py"),
        ("-N 2-4 --gres=gpu:8", f"srun {C10D} --nnodes 2:4 train.py"),
        ("-N 1 --exclusive", "torchrun --nproc_per_node 8 train.py"),
        ("-N 1", "srun --gpus 2 torchrun --nproc_per_node 2 train.py"),
        ("-N 1", "python train.py"),
    ],
)
def test_a_sound_batch_script_is_quiet(directives, line):
    assert verdicts(batch(directives, line))["job.slurm"].status == "pass"


@pytest.mark.parametrize(
    ("directives", "line", "said"),
    [
        ("-N 2 --ntasks-per-node=4", "srun python train.py", None),
        ("-N 1 --ntasks-per-node=4", "srun python train.py", "expects 2 nodes"),
        ("-N 2 --ntasks-per-node=1", "srun python train.py", "#SBATCH --ntasks-per-node=4"),
        ("-N 2 --ntasks-per-node=4", "python train.py", "without srun"),
    ],
)
def test_lightning_takes_its_ranks_from_slurm(directives, line, said):
    write("train.py", "import lightning\nlightning.Trainer(devices=4, num_nodes=2)")
    found = verdicts(batch(f"{directives} --gres=gpu:4", line))["job.slurm"]
    assert said in text_of(found) if said else found.status == "pass"


@pytest.mark.parametrize(("rank", "status"), [("", "warn"), (", rank=int(os.environ['SLURM_PROCID'])", "pass")])
def test_a_rank_that_the_batch_script_exports(rank, status):
    write("train.py", f"import os, torch\ntorch.distributed.init_process_group('nccl'{rank})")
    spec = batch("-N 1 --ntasks-per-node=4 --gres=gpu:4", "export RANK=$SLURM_PROCID\nsrun python train.py")
    assert verdicts(spec)["job.slurm"].status == status


def test_dos_line_ends_are_reported():
    Path("job.sh").write_bytes(b"#!/bin/bash\r\n#SBATCH --gres=gpu:1\r\npython train.py\r\n")
    assert verdicts(command("sbatch job.sh"))["job.slurm"].status == "warn"
    assert "DOS line ends" in text_of(verdicts(command("bash job.sh"))["job.config"])


@pytest.mark.parametrize(
    "line",
    [
        "torchrun --nnodes $NODES train.py",
        "torchrun --nnodes 1:4 train.py",
        "torchrun $OPTIONS train.py",
        "deepspeed --hostfile $HOSTS train.py",
        "accelerate launch --num_machines $NODES --num_processes 16 train.py",
        "mpirun --hostfile gone -np 16 python train.py",
        "NNODES=$NODES llamafactory-cli train c.yaml",
        "srun python train.py",
        "sbatch -N $NODES --wrap 'srun python train.py'",
        "#SBATCH --gres=gpu:8\ntorchrun --nnodes $SLURM_NNODES train.py",
    ],
)
def test_nodes_that_only_the_run_knows_are_a_guess(line):
    assert origin(config("job.sh", line), "launch.nnodes") == "guessed"


def test_mpirun_spreads_its_ranks_over_the_allocation():
    assert values(batch("-N 2", "mpirun -np 16 python train.py"), "launch.nnodes", "launch.nproc") == (2, 8)
    assert values(command("mpirun -H a:4,b:4 -np 8 python train.py"), "launch.nnodes", "launch.nproc") == (2, 4)


def test_a_job_that_is_submitted_from_another_has_its_own_numbers():
    write("job.sh", "#!/bin/bash\n#SBATCH --gres=gpu:1\nsrun python train.py")
    spec = command("sbatch job.sh", SLURM_JOB_ID="7", SLURM_JOB_NUM_NODES="4", SLURM_NTASKS="32")
    assert (spec.is_submitted, *values(spec, "launch.nnodes", "launch.nproc")) == (True, 1, None)


@pytest.mark.parametrize(
    ("directives", "card"),
    [
        ("--gres=gpu:a100:4", "a100"),
        ("--gpus-per-node=h100:8", "h100"),
        ("--gres=gpu:4 -C a100&80gb", "a100_80gb"),
        ("--gres=gpu:4 --constraint=skylake,v100", "v100"),
        ("--gres=gpu:4 -C v100|a100", None),
        ("--gres=gpu:4 -C skylake", None),
    ],
)
def test_the_card_that_is_asked_for(directives, card):
    assert batch(directives, "torchrun train.py").value("resources.gpu") == card
