"""Frameworks' own commands, a job's variables and GPUs, and scripts with several launches."""

import shlex

import pytest

from preflight.job import read_job
from preflight.job.native import read_assignment
from preflight.records.request import Request
from tests.job.support import command, config, line_for, origin, values, write
from tests.support import verdicts

MODEL = "Qwen/Qwen2.5-7B"
POD = """
    apiVersion: v1
    kind: Pod
    spec:
      nodeSelector: {cloud.google.com/gke-accelerator: nvidia-tesla-t4, zone: a100}
      containers:
      - command: [python, train.py, --workers, "4"]
        resources: {limits: {nvidia.com/gpu: 1}}
"""


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        (f"NPROC_PER_NODE=4 swift sft --model {MODEL}", 4),
        (f"swift sft --model {MODEL}", None),
        (f"trl sft --model_name_or_path {MODEL} --num_processes 2", 2),
        (f"trl sft --nproc_per_node=3 --model_name_or_path {MODEL}", 3),
        (f"trl dpo --model_name_or_path {MODEL} --accelerate_config zero3", 8),
        (f"ray job submit --no-wait -- python -m verl.trainer.main_ppo actor_rollout_ref.model.path={MODEL}", 8),
        (f"composer -n 2 train.py --model_name_or_path {MODEL}", 2),
        (f"fabric run train.py --devices 4 --model_name_or_path {MODEL}", 4),
        (f"mim train mmdet --launcher pytorch --gpus 4 --model_name_or_path {MODEL}", 4),
    ],
)
def test_the_ranks_and_the_model(line, ranks):
    assert values(command(line), "model.path", "launch.nproc") == (MODEL, ranks)


def test_trl_takes_launcher_options_from_its_config():
    write("c.yaml", f"model_name_or_path: {MODEL}\naccelerate_config: zero2\nnum_processes: 4")
    assert values(command("trl sft --config c.yaml"), "launch.nproc", "train.strategy") == (4, "zero2")


@pytest.mark.parametrize("assign", ["read -r -d '' words <<END\n{}\nEND", "words=$(cat <<END\n{}\nEND\n)"])
def test_a_command_in_a_here_document(assign):
    text = assign.format("train.py \\\n  --batch_size 12") + "\ntorchrun $words"
    assert config("run.sh", text).value("train.batch_size") == 12


@pytest.mark.cuda_torch
@pytest.mark.parametrize("ranks", [1, 2])
def test_accelerate_accepts_a_fix_for_the_ranks(ranks):
    launch = pytest.importorskip("accelerate.commands.launch")
    line = line_for(command("accelerate launch --multi_gpu --num_processes 4 train.py"), "launch.nproc", ranks)
    words = [*shlex.split(line, comments=True), *([] if "remove --multi_gpu" in line else ["--multi_gpu"])]
    arguments = launch._validate_launch_command(launch.launch_command_parser().parse_args([*words, "train.py"]))[0]
    assert arguments.num_processes == ranks


@pytest.mark.parametrize(
    "line",
    [
        "unset CUDA_VISIBLE_DEVICES\n",
        "env -u CUDA_VISIBLE_DEVICES ",
        "export CUDA_VISIBLE_DEVICES=$(pick-gpus)\n",
        "[ -f all ] && unset CUDA_VISIBLE_DEVICES\n",
    ],
)
def test_a_variable_that_the_job_lifts_no_longer_counts(line):
    spec = config("run.sh", f"{line}torchrun --nproc_per_node 4 train.py")
    assert verdicts(spec, {"env": {"CUDA_VISIBLE_DEVICES": "0"}})["cuda.devices"].status == "pass"


def test_a_variable_that_is_set_again_counts():
    spec = config("run.sh", "unset NCCL_DEBUG\nexport NCCL_DEBUG=INFO\ntorchrun train.py")
    assert values(spec, "launch.env", "launch.unset") == ({"NCCL_DEBUG": "INFO"}, None)


@pytest.mark.parametrize(
    "options",
    [
        "--gpus '\"device=2,3\"'",
        "--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=2,3",
        "--device nvidia.com/gpu=2 --device nvidia.com/gpu=3",
    ],
)
def test_the_gpus_of_a_container(options):
    assert values(command(f"docker run {options} image python t.py"), "resources.gpus", "resources.gpu_ids") == (
        2,
        ("2", "3"),
    )


def test_a_pod_names_its_card_and_lacks_shm():
    spec = config("pod.yaml", POD)
    assert spec.value("resources.gpu") == "nvidia-tesla-t4"
    assert any("emptyDir" in note.fix for note in spec.notes)


def test_an_installation_hides_the_environment():
    assert config("run.sh", "python -m pip install peft\npython train.py").python_wrapper == "pip install"


def test_every_launch_is_read_and_takes_our_own_flags():
    write("train.py")
    write("run.sh", "python prepare.py\nfor size in 2 4 8; do\n  torchrun train.py --batch_size $size\ndone")
    spec = read_job(Request(configs=("run.sh",), settings=read_assignment("train.epochs=3"), machine="m.yaml"))
    launches = [values(one, "train.batch_size", "train.epochs") for one in (spec, *spec.other_launches)]
    assert launches == [(2, 3), (4, 3), (8, 3)]
    assert origin(spec.other_launches[0], "launch.launcher") == "stated"
