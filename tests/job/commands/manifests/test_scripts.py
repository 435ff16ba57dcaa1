"""Shell scripts and batch scripts."""

import json
import os

import pytest

from preflight.job.commands.files import read_file
from preflight.job.scope import Scope
from preflight.measurements.settings import with_observed_settings
from preflight.records.errors import InputError
from preflight.records.measurement import GpuUse, Measurement, RunOutcome
from preflight.records.observations import GpuPeak
from preflight.records.units import GiB, MiB
from tests.job.support import command, config, line_for, origin, values, warnings, write
from tests.support import context_for, run_preflight, text_of, verdicts

BATCH = """
    #!/bin/bash
    #SBATCH --job-name="a b" --nodes=2
    #SBATCH --gres=gpu:a100:4   # per node
    ##SBATCH --mem=1T
    #SBATCH -c 32

    #SBATCH --mem 96G
    module load cuda
    export NCCL_SOCKET_IFNAME=ib0 HF_TOKEN=secret
    HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n1)
    preflight --config "$0" -- torchrun --nproc_per_node 99 other.py || exit 1
    python prepare_data.py --batch_size 1000
    OPTIONS=(--nnodes $SLURM_NNODES --nproc_per_node "$SLURM_GPUS_ON_NODE"
             --rdzv_backend c10d --rdzv_endpoint "$HEAD:29500")
    srun torchrun "${OPTIONS[@]}" \\
        train.py --batch_size 24 2>&1 | tee log
"""


def batch(*directives, launch="srun python train.py"):
    return config("job.sbatch", "\n".join(["#!/bin/bash", *(f"#SBATCH {line}" for line in directives), launch]))


def test_a_batch_script():
    spec = config("job", BATCH)
    assert values(spec, "resources.memory", "resources.gpus", "resources.cpus") == (96 * GiB, 4, 32)
    assert values(spec, "launch.nproc", "launch.nnodes", "train.batch_size") == (4, 2, 24)
    assert values(spec, "launch.script", "launch.env") == ("train.py", {"NCCL_SOCKET_IFNAME": "ib0"})
    assert (spec.scheduler, origin(spec, "launch.nproc"), warnings(spec)) == ("slurm", "stated", [])
    assert line_for(spec, "resources.memory", 200 * GiB) == "#SBATCH --mem 200G"
    assert line_for(spec, "resources.gpus", 8) == "#SBATCH --gres=gpu:a100:8"


@pytest.mark.parametrize(
    ("directives", "memory"),
    [
        (["--mem=4000"], 4000 * MiB),
        (["--mem=64GB"], 64 * GiB),
        (["--mem=1t"], 1024 * GiB),
        (["--mem=0"], None),
        (["--mem-per-cpu=2G", "--ntasks-per-node=4", "--cpus-per-task=8"], 64 * GiB),
        (["--mem-per-cpu=2G", "--exclusive"], None),
        (["--mem-per-gpu=40G", "--gpus=16", "-N2"], 320 * GiB),
        (["--mem=8G", "--mem=16G"], 16 * GiB),
    ],
)
def test_slurms_memory(directives, memory):
    assert batch(*directives).value("resources.memory") == memory


def test_a_share_of_memory_is_fixed_as_a_share():
    spec = batch("--mem-per-gpu=40G", "--gpus-per-node=4")
    assert line_for(spec, "resources.memory", 200 * GiB) == "#SBATCH --mem-per-gpu=50G"


def test_tasks_are_ranks_only_under_srun():
    spec = batch("--ntasks-per-node=4", "--gpus-per-task=1")
    assert values(spec, "launch.nproc", "resources.gpus") == (4, 4)
    assert line_for(spec, "launch.nproc", 2) == "#SBATCH --ntasks-per-node=2"
    assert batch("--ntasks-per-node=4", launch="python train.py").value("launch.nproc") is None


def test_an_exclusive_job_may_use_more_gpus_than_it_names():
    def gpus(ranks):
        return batch("--gres=gpu:2 --exclusive", launch=f"torchrun --nproc {ranks} train.py").value("resources.gpus")

    assert (gpus(2), gpus(8)) == (2, None)


def test_a_directive_after_the_first_command_does_not_count():
    spec = batch("-N1", launch="set -e\n#SBATCH --mem=8G\npython train.py")
    assert spec.value("resources.memory") is None
    assert "line 4" in warnings(spec)[0]


@pytest.mark.parametrize("size", ["1.5G", "{{memory}}"])
def test_a_size_that_cannot_be_read_is_said(size):
    spec = batch(f"--mem={size}")
    assert spec.value("resources.memory") is None
    assert size in warnings(spec)[0]


def test_sbatchs_options_win_and_bash_ignores_the_directives():
    write("job.sh", "#!/bin/sh\n#SBATCH --mem-per-cpu=1G --gpus=2\ntorchrun --nproc_per_node $1 train.py")
    assert values(command("sbatch --mem=9G job.sh 2"), "resources.memory", "launch.nproc") == (9 * GiB, 2)
    assert values(command("bash job.sh 3"), "resources.gpus", "launch.nproc") == (None, 3)
    assert command("sbatch -G 4 --wrap 'torchrun --nproc_per_node 4 train.py'").value("launch.nproc") == 4


def test_inside_the_job_what_was_granted_counts_and_not_the_directives():
    spec = config("spool/slurm_script", BATCH, SLURM_JOB_ID="7", SLURM_NNODES="1", SLURM_GPUS_ON_NODE="2")
    assert values(spec, "resources.memory", "launch.nproc", "launch.nnodes") == (None, 2, 1)


def test_a_batch_script_in_a_here_document():
    text = "G=2\nsbatch <<EOF\n#!/bin/bash\n#SBATCH --gpus=$G\ntorchrun --nproc_per_node \\$SLURM_GPUS train.py\nEOF"
    assert values(config("submit.sh", text), "resources.gpus", "launch.nproc") == (2, 2)


@pytest.mark.parametrize(
    "text",
    [
        "preflight run --config other.yaml -- torchrun --nproc_per_node 6 train.py",
        "python -m preflight --nproc 2 -- torchrun t.py\ntorchrun -m preflight fleet\ntorchrun --nproc 6 train.py",
        "preflight measure -- torchrun --nproc 2 train.py\nexec torchrun --nproc 6 train.py",
        "# torchrun --nproc 2 a.py\necho torchrun --nproc 2 a.py\npip install deepspeed x\ntorchrun --nproc 6 train.py",
        "torchrun --nproc 2 convert.py\npython -m pip install x\nnohup torchrun --nproc 6 train.py > log &",
        'RUN="torchrun --nproc 6"\nsrun --wait=60 bash -ec "$RUN --node_rank \\$SLURM_PROCID train.py"',
        "main() {\n  $PYTHON -m torch.distributed.run --nproc $1 train.py\n}\nmain 6",
        "for lr in 1 2; do torchrun --nproc 6 train.py --lr $lr; done",
        "export KEY=<your-key>\n$PROFILER torchrun --nproc 6 train.py",
        '[ -z "$DATA" ] && { echo usage; exit 1; }\ntorchrun --nproc 6 train.py',
    ],
)
def test_finds_the_launch(text):
    spec = config("train.sh", text)
    assert (*values(spec, "launch.nproc", "launch.script"), origin(spec, "launch.nproc")) == (
        6,
        "train.py",
        "stated",
    )


def test_follows_scripts_and_folders():
    write("tools/dist.sh", 'cd "$(dirname "$0")/.."\ntorchrun --nproc_per_node $2 tools/train.py --config $1 "${@:3}"')
    write("tools/train.py")
    write("a.yaml", "batch_size: 8\nnum_workers: 2\n")
    spec = config("start.sh", "bash tools/dist.sh a.yaml 4 --batch_size 16")
    assert values(spec, "launch.nproc", "train.batch_size", "loader.num_workers") == (4, 16, 2)


def test_a_config_that_the_script_writes_wins_over_a_stale_one():
    write("a.yaml", "batch_size: 1")
    text = "B=8\ncat > a.yaml <<EOF\nbatch_size: $B\nEOF\npython train.py --config a.yaml"
    assert config("train.sh", text).value("train.batch_size") == 8


def test_a_default_gives_way_to_the_environment():
    text = "torchrun --nproc_per_node ${GPUS:-8} train.py"
    assert config("a.sh", text).value("launch.nproc") == 8
    assert config("a.sh", text, GPUS="2").value("launch.nproc") == 2


@pytest.mark.parametrize(
    "text",
    [
        "torchrun --nproc_per_node ${1:-16} train.py",
        "N=16\nif [ -f small ]; then N=2; fi\ntorchrun --nproc_per_node $N train.py",
        "if [ -f big ]; then torchrun --nproc_per_node 16 train.py; else torchrun --nproc_per_node 2 train.py; fi",
        "if [ -f big ]; then torchrun --nproc_per_node 16 train.py; else python train.py; fi",
    ],
)
def test_what_hangs_on_a_condition_never_fails_a_job(text):
    spec = config("train.sh", text)
    assert (spec.value("launch.nproc"), origin(spec, "launch.nproc")) == (16, "guessed")
    assert verdicts(spec)["cuda.devices"].status == "warn"


def test_a_variable_under_a_condition_is_left_out():
    text = "export NCCL_DEBUG=INFO\n[ -d /efa ] && export NCCL_SOCKET_IFNAME=efa0\ntorchrun --nproc 2 train.py"
    spec = config("train.sh", text)
    assert (spec.value("launch.env"), origin(spec, "launch.nproc")) == ({"NCCL_DEBUG": "INFO"}, "stated")


def test_an_environment_that_the_script_picks(tmp_path):
    write("venv/pyvenv.cfg")
    (tmp_path / write("venv/bin/python")).chmod(0o755)
    write("a.sh", "source venv/bin/activate\npython train.py")
    write("b.sh", "conda activate train\npython train.py")
    seen, hidden = (read_file(name, scope=Scope.of_this_host()) for name in ("a.sh", "b.sh"))
    assert (seen.python, seen.python_wrapper) == (str(tmp_path / "venv/bin/python"), None)
    assert hidden.python_wrapper == "conda activate"


def test_scripts_that_call_each_other():
    write("b.sh", "bash a.sh\n./b.sh\nsbatch b.sh\ntorchrun --nproc 3 train.py")
    assert config("a.sh", "bash b.sh; bash a.sh").value("launch.nproc") == 3


def test_a_pipe_is_never_opened():
    os.mkfifo("pipe.sh")
    assert config("a.sh", "source pipe.sh\nbash pipe.sh\ntorchrun --nproc 3 t.py").value("launch.nproc") == 3


def test_what_comes_before_a_mistake_is_kept():
    spec = batch("--mem=8G", launch="torchrun --nproc 3 train.py\necho 'oops")
    assert values(spec, "resources.memory", "launch.nproc") == (8 * GiB, 3)
    assert "line 4 is never closed" in warnings(spec)[0]


def test_a_batch_script_without_a_launch_still_gives_its_request():
    spec = batch("--mem=8G", launch="export NCCL_DEBUG=INFO\n./a.out")
    assert values(spec, "resources.memory", "launch.env") == (8 * GiB, {"NCCL_DEBUG": "INFO"})
    assert "no launch command" in warnings(spec)[0]


@pytest.mark.parametrize("line", ["bash absent.sh", "./absent.sh 8", "sbatch absent.sh"])
def test_a_script_that_is_not_there_is_not_said_to_lack_a_launch(line):
    (warning,) = warnings(command(line))
    assert "absent.sh: no such file here" in warning and "no launch command" not in warning


@pytest.mark.parametrize(
    ("text", "why"),
    [("apt-get install -y git", "no line"), ("echo x\n" * 300_000, "too long"), ("if (", "only in part")],
    ids=["chores", "huge", "broken"],
)
def test_a_script_that_trains_nothing_is_refused(text, why):
    with pytest.raises(InputError, match=f"a.sh: this is not a training config: .*{why}"):
        config("a.sh", text)


def test_the_request_is_judged_before_it_is_submitted():
    write("job.sbatch", BATCH.replace("--mem 96G", "--mem 8G"))
    job = ["--format=json", "--config=job.sbatch", "--set=dataset.samples=1000", "--set=dataset.cache=ram"]
    for sample, failed in (("1KiB", []), ("10MiB", ["memory.host"])):
        done = run_preflight(*job, f"--set=dataset.sample_bytes={sample}")
        assert [check["id"] for check in json.loads(done.stdout)["checks"] if check["status"] == "fail"] == failed
    assert "#SBATCH --mem " in done.stdout


def test_more_ranks_than_gpus_asked_for():
    spec = batch("--gres=gpu:2", launch="torchrun --nproc_per_node=4 train.py")
    verdict = verdicts(spec)["cuda.devices"]
    assert len(context_for(spec).machine.visible_gpus) == 2
    assert verdict.status == "fail"
    assert "--nproc_per_node=2" in text_of(verdict)


def test_a_measurement_of_the_first_launch_leaves_the_others_open():
    spec = config("two.sh", "python train.py --width 64\npython train.py --width 4096")
    measurement = Measurement(outcome=RunOutcome(finished=True), gpu=GpuUse(peaks=(GpuPeak(),)))
    measured = with_observed_settings(spec, measurement)
    assert [note.text for note in measured.notes if note.is_undecided] == [
        "of 2 launch commands, only the first to train was measured"
    ]
